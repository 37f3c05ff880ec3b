"""DetectoRS's neck (Qiao et al., 2021), which feeds its pyramid into a second ResNet to get a second pyramid."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class _FeedbackStage(nn.Module):
    """A ResNet's stage, whose first block adds a map from the pyramid before its last ReLU."""

    def __init__(self, stage: nn.Sequential, feedback_width: int, width: int) -> None:
        super().__init__()
        # The type is `Any` because mypy cannot see the attributes of a block in a Sequential.
        self.first: Any = stage[0]
        self.rest = stage[1:]
        self.rfp_conv = nn.Conv2d(feedback_width, width, 1)

    def forward(self, x: Tensor, feedback: Tensor) -> Tensor:
        x = self.first.residual_sum(x) + self.rfp_conv(feedback)
        result: Tensor = self.rest(x.relu_())
        return result


class Recursive(nn.Module):
    """The recursive feature pyramid. Its inputs are the images, and then the first ResNet's four maps.

    Args:
        pyramid: makes the FPN, which runs on the maps of both ResNets.
        second: makes the second ResNet.
        branch_width: the number of channels in each branch of the atrous spatial pyramid pooling (ASPP), which computes
            the feedback from the first pyramid.
        dilations: the dilation of each ASPP branch. One more branch averages the whole map.
        channels: the number of channels of each input, starting with the images.
    """

    def __init__(
        self,
        channels: Sequence[int],
        pyramid: Callable[[Sequence[int]], Any],
        second: Callable[[], Any],
        branch_width: int,
        dilations: Sequence[int],
    ) -> None:
        super().__init__()
        self.pyramid = pyramid(channels[1:])
        self.channels = self.pyramid.channels
        width = self.channels[0]
        feedback_width = branch_width * (len(dilations) + 1)

        # The last three stages take feedback, so they move out of the second ResNet and into `fed`. The remaining
        # ResNet returns a list that holds only the first stage's map.
        resnet = second()
        self.fed = nn.ModuleList()
        for index in (1, 2, 3):
            stage = resnet.pop(f"layer{index + 1}")
            self.fed.append(_FeedbackStage(stage, feedback_width, resnet.channels[index]))
        self.second = resnet

        self.aspp = nn.ModuleList()
        for dilation in dilations:
            if dilation > 1:
                self.aspp.append(nn.Conv2d(width, branch_width, 3, padding=dilation, dilation=dilation))
            else:
                self.aspp.append(nn.Conv2d(width, branch_width, 1))
        self.whole = nn.Conv2d(width, branch_width, 1)
        self.rfp_weight = nn.Conv2d(width, 1, 1)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        first_pyramid = self.pyramid(inputs[1:])
        second_maps = self.second(inputs[0])
        for index, stage in enumerate(self.fed):
            feedback = self._feedback(first_pyramid[index + 1])
            second_maps.append(stage(second_maps[-1], feedback))
        second_pyramid = self.pyramid(second_maps)

        # At each pixel, a learned gate from 0 to 1 blends from the first pyramid to the second.
        mixed: list[Tensor] = []
        for level in range(len(first_pyramid)):
            gate = self.rfp_weight(second_pyramid[level]).sigmoid()
            mixed.append(first_pyramid[level] + gate * (second_pyramid[level] - first_pyramid[level]))
        return mixed

    def _feedback(self, x: Tensor) -> Tensor:
        """Runs the ASPP on one map of the first pyramid, and concatenates the branches' outputs."""
        branches = [conv(x) for conv in self.aspp]
        branches.append(self.whole(x.mean([2, 3], keepdim=True)).expand_as(branches[0]))
        return torch.cat(branches, dim=1).relu_()
