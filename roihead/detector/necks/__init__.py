"""The necks of other libraries. Each is made for a list of maps' channels, and has the `channels` of its own."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn


class WithNecks(nn.Module):
    """A body and its necks. The first has the state-dict keys of torchvision's `fpn`."""

    def __init__(self, body: Any, necks: Sequence[Callable[[list[int]], Any]]) -> None:
        super().__init__()
        parts = [body]
        for neck in necks:
            parts.append(neck(parts[-1].channels))
        self.body, self.later, self.channels = body, nn.ModuleList(parts[2:]), list(parts[-1].channels)
        self.fpn: Any = parts[1] if necks else None

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.body(images)
        if self.fpn is not None:
            maps = self.fpn(maps)
        for neck in self.later:
            maps = neck(maps)
        return {str(level): own for level, own in enumerate(maps)}
