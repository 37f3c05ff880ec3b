"""HRNet (Wang et al., 2020), from timm's layers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ...head.layers import fix_statistics
from ..backbone import from_timm

_PARTS = "conv1 bn1 conv2 bn2 layer1 transition1 stage2 transition2 stage3 transition3 stage4"


class HRNet(nn.Module):
    """`stages` are timm's, by name. With `fixed`, BatchNorm keeps its statistics in training."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, stages: Mapping[str, Mapping[str, Any]], fixed: bool) -> None:
        super().__init__()
        whole = from_timm("models.hrnet", "HRNet").HighResolutionNet({"stem_width": 64, **stages}, head="")
        for name in _PARTS.split():
            self.add_module(name, getattr(whole, name))
        self.channels = list(stages["stage4"]["num_channels"])
        if fixed:
            fix_statistics(self)

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.layer1(self.bn2(self.conv2(self.bn1(self.conv1(images)).relu_())).relu_())
        maps: list[Tensor] = [layers(x) for layers in self.transition1]
        for block in self.stage2:  # TorchScript cannot call timm's own sequence of them
            maps = block(maps)
        maps = maps + [self.transition2[-1](maps[-1])]  # noqa: RUF005, since TorchScript has no `*`
        for block in self.stage3:
            maps = block(maps)
        maps = maps + [self.transition3[-1](maps[-1])]  # noqa: RUF005
        for block in self.stage4:
            maps = block(maps)
        return maps
