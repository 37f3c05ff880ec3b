"""Mask Scoring R-CNN (Huang et al., 2019): a branch that predicts how well each mask fits its object."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...ops import PyramidRoIAlign
from ...ops.presets import TORCHVISION, Preset
from ..box.layers import at_least_fp32
from ..sampling.samples import Samples
from .branch import Branch, RoIs
from .mask import kaiming_init


class MaskScoring(Branch):
    """Gives `mask_iou`, and multiplies the scores by it. The head needs masks of 28 by 28.

    Args:
        in_channels, num_classes, strides, preset: the head's.
        width, hidden: of its four convolutions, and of its two hidden linear layers.
        rescore: False leaves the scores alone. The paper scores boxes so, and only masks by the product.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        strides: Sequence[float] = (4, 8, 16, 32),
        *,
        width: int = 256,
        hidden: int = 1024,
        rescore: bool = True,
        preset: Preset = TORCHVISION,
    ) -> None:
        super().__init__({"mask_iou": "values"} | ({"scores": "values"} if rescore else {}), {"masks": "masks"})
        self.pool = PyramidRoIAlign(14, strides, preset=preset)
        self.layers = nn.Sequential()
        for channels, stride in ((in_channels + 1, 1), (width, 1), (width, 1), (width, 2)):
            self.layers.extend([nn.Conv2d(channels, width, 3, stride, 1), nn.ReLU()])
        self.layers.extend(
            [nn.Flatten(), nn.Linear(width * 49, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()]
        )
        kaiming_init(self)
        self.hidden, self.bounds = hidden, (0.0, 1.0)
        self.set_classes(num_classes)

    def set_classes(self, labels: int) -> None:
        """Makes a new predictor, for this many labels."""
        self.predictor = nn.Linear(self.hidden, labels)
        nn.init.normal_(self.predictor.weight, std=0.01)
        nn.init.constant_(self.predictor.bias, 0.5)

    def forward(self, features: list[Tensor], rois: RoIs, earlier: dict[str, Tensor]) -> dict[str, Tensor]:
        pooled = self.pool(features, rois.boxes, rois.image_index)
        masks = functional.max_pool2d(earlier["masks"][:, None], 2).to(pooled.dtype)
        every = self.predictor(self.layers(torch.cat([pooled, masks], dim=1)))
        estimate = at_least_fp32(every.gather(1, rois.labels[:, None])[:, 0])
        iou = estimate.clamp(self.bounds[0], self.bounds[1])
        return {"mask_iou": iou, "scores": rois.scores * iou, "estimate": estimate}

    def losses(self, outputs: dict[str, Tensor], targets: dict[str, Tensor], samples: Samples) -> dict[str, Tensor]:
        """Half the mean squared error, over the masks that touch their object."""
        predicted, true = (outputs["masks"] > 0.5).float(), (targets["masks"] >= 0.5).float()
        size = samples.boxes[:, 2:] - samples.boxes[:, :2]
        pixels_inside = targets["masks"].mean([1, 2]) * size[:, 0] * size[:, 1]
        # In cells of the mask, with the part of the object that the box misses.
        whole = true.sum([1, 2]) * (targets["masks_area"] / pixels_inside.clamp(min=1e-7)).clamp(min=1)
        shared = (predicted * true).sum([1, 2])
        iou = shared / (predicted.sum([1, 2]) + whole - shared).clamp(min=1e-7)
        weights = samples.weights * (iou > 0)
        errors = (outputs["estimate"] - iou).square()
        return {"loss_mask_iou": 0.5 * (errors * weights).sum() / weights.sum().clamp(min=1e-7)}
