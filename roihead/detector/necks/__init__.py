"""The necks of other libraries, and in `light` that of the designed models.

Another library's neck is built from the number of channels of each input map. Its attribute `channels` lists the number
of channels of each output map.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn


class WithNecks(nn.Module):
    """Runs a backbone's body and then its necks. The first neck has the state-dict keys of torchvision's `fpn`.

    Args:
        body: maps images to a list of feature maps, and lists their numbers of channels in `channels`.
        necks: a function for each neck, which builds the neck from the `channels` of the module before it.
    """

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
        self.fpn = modules[0] if modules else None

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.body(images)
        if self.fpn is not None:
            maps = self.fpn(maps)
        for neck in self.later:
            maps = neck(maps)
        return {str(level): feature_map for level, feature_map in enumerate(maps)}
