"""The necks of other libraries. Each is made for the widths of its input maps, and has its outputs' in `channels`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn


class WithNecks(nn.Module):
    """Runs a backbone's body and then its necks. The first neck has the state-dict keys of torchvision's `fpn`."""

    def __init__(self, body: Any, necks: Sequence[Callable[[list[int]], Any]]) -> None:
        super().__init__()
        channels = body.channels
        modules = []
        for make_neck in necks:
            neck = make_neck(channels)
            modules.append(neck)
            channels = neck.channels
        self.channels = list(channels)
        self.body = body
        self.later = nn.ModuleList(modules[1:])
        self.fpn: Any = modules[0] if modules else None

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.body(images)
        if self.fpn is not None:
            maps = self.fpn(maps)
        for neck in self.later:
            maps = neck(maps)
        return {str(level): feature_map for level, feature_map in enumerate(maps)}
