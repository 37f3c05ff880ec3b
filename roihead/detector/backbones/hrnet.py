"""HRNet (Wang et al., 2020), from timm's layers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ...head.layers import fix_statistics
from ..backbone import from_timm

_STEM_LAYERS = ("conv1", "bn1", "conv2", "bn2")
_STAGE_LAYERS = ("layer1", "transition1", "stage2", "transition2", "stage3", "transition3", "stage4")


class HRNet(nn.Module):
    """Keeps maps of four resolutions side by side, and returns them all.

    Args:
        stages: timm's settings for each stage, by its name.
        freeze_statistics: whether BatchNorm keeps its statistics in training.
    """

    if TYPE_CHECKING:  # `__init__` adds the layers by name, which mypy cannot follow

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, stages: Mapping[str, Mapping[str, Any]], freeze_statistics: bool) -> None:
        super().__init__()
        # Only the layers of timm's model are kept. An empty `head` builds no classifier, and 64 is HRNet's stem width.
        timm_model = from_timm("models.hrnet", "HRNet").HighResolutionNet({"stem_width": 64, **stages}, head="")
        for name in _STEM_LAYERS + _STAGE_LAYERS:
            self.add_module(name, getattr(timm_model, name))
        self.channels = list(stages["stage4"]["num_channels"])
        if freeze_statistics:
            fix_statistics(self)

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.bn1(self.conv1(images)).relu_()
        x = self.bn2(self.conv2(x)).relu_()
        x = self.layer1(x)
        maps: list[Tensor] = [layers(x) for layers in self.transition1]
        for block in self.stage2:  # TorchScript cannot call timm's container of these blocks
            maps = block(maps)
        # Each later stage adds a coarser map, made from the coarsest so far.
        maps = maps + [self.transition2[-1](maps[-1])]  # noqa: RUF005, since TorchScript has no `*`
        for block in self.stage3:
            maps = block(maps)
        maps = maps + [self.transition3[-1](maps[-1])]  # noqa: RUF005
        for block in self.stage4:
            maps = block(maps)
        return maps
