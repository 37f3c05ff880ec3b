"""DetectoRS's neck (Qiao et al., 2021), which feeds its pyramid into a second ResNet, and mixes the two."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class _Fed(nn.Module):
    """A ResNet's stage, whose first block adds a map to its sum."""

    def __init__(self, stage: nn.Sequential, in_width: int, width: int) -> None:
        super().__init__()
        self.first: Any = stage[0]
        self.rest, self.rfp_conv = stage[1:], nn.Conv2d(in_width, width, 1)

    def forward(self, x: Tensor, feed: Tensor) -> Tensor:
        result: Tensor = self.rest((self.first.summed(x) + self.rfp_conv(feed)).relu_())
        return result


class Recursive(nn.Module):
    """It takes the images and then four maps. `widening` has the dilations of all branches but the global one."""

    def __init__(
        self,
        channels: Sequence[int],
        pyramid: Callable[[Sequence[int]], Any],
        second: Callable[[], Any],
        branch_width: int,
        widening: Sequence[int],
    ) -> None:
        super().__init__()
        self.pyramid, net = pyramid(channels[1:]), second()
        self.channels, width, fed = self.pyramid.channels, self.pyramid.channels[0], branch_width * (len(widening) + 1)
        self.fed = nn.ModuleList(_Fed(net.pop(f"layer{n + 1}"), fed, net.channels[n]) for n in (1, 2, 3))
        self.second = net  # what is left of it gives the first map
        self.aspp = nn.ModuleList(nn.Conv2d(width, branch_width, 1 + 2 * (d > 1), 1, d * (d > 1), d) for d in widening)
        self.whole, self.rfp_weight = nn.Conv2d(width, branch_width, 1), nn.Conv2d(width, 1, 1)

    def forward(self, given: list[Tensor]) -> list[Tensor]:
        first, again = self.pyramid(given[1:]), self.second(given[0])
        for index, stage in enumerate(self.fed):
            parts = [branch(first[index + 1]) for branch in self.aspp]
            parts.append(self.whole(first[index + 1].mean([2, 3], keepdim=True)).expand_as(parts[0]))
            again.append(stage(again[-1], torch.cat(parts, dim=1).relu_()))
        second = self.pyramid(again)
        return [own + self.rfp_weight(second[i]).sigmoid() * (second[i] - own) for i, own in enumerate(first)]
