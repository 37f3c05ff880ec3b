"""PointRend (Kirillov et al., 2020): a coarse mask, which is enlarged and predicted again where it is least sure."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...ops import pyramid_roi_align
from ..box.layers import at_least_fp32
from ..layers import PLAIN, ConvFcLayers
from ..sampling.samples import Samples
from .branch import Branch, RoIs
from .mask import own_class


class PointRend(Branch):
    """Gives `masks`, from the one map at `level`.

    Args:
        classes: without the background.
        pooled, side: the sides of what is pooled, and of the coarse mask.
        width, fc_widths: of the coarse head. With `narrows` it starts with a 1 by 1 convolution.
        point_widths: of the point head, whose layers each get the coarse logits again with `repeats`.
        counts: how many points are predicted at the coarse side, and after each doubling of it.
        training_points: how many train a mask, what share of them are the least sure, and of how many times as many.
    """

    __constants__ = ("level", "repeats")

    def __init__(
        self,
        channels: int,
        classes: int,
        *,
        level: int,
        stride: int,
        pooled: int,
        side: int,
        width: int,
        narrows: bool,
        fc_widths: Sequence[int],
        point_widths: Sequence[int],
        repeats: bool,
        counts: Sequence[int],
        training_points: tuple[int, float, float],
    ) -> None:
        super().__init__({"masks": "masks"}, {"masks": "masks"}, 16 * side)
        self.level, self.stride, self.pooled, self.side = level, float(stride), pooled, side
        self.counts, self.training_points, self.repeats = tuple(counts), training_points, repeats
        self.narrow = PLAIN.block(channels, width, 1) if narrows else nn.Identity()
        self.halve = PLAIN.block(width if narrows else channels, width, 2, 2)
        self.coarse = ConvFcLayers(width, [pooled // 2] * 2, (), fc_widths)
        self.widths = [channels, *point_widths]
        self.set_classes(classes)

    def set_classes(self, classes: int) -> None:
        """Makes the layers that depend on their number."""
        self.prediction = nn.Linear(self.coarse.out_features, classes * self.side**2)
        inputs = [width + classes * (self.repeats or not index) for index, width in enumerate(self.widths)]
        self.fcs = nn.ModuleList(nn.Conv1d(inputs[index], width, 1) for index, width in enumerate(self.widths[1:]))
        self.predictor = nn.Conv1d(inputs[-1], classes, 1)

    def forward(self, features: list[Tensor], rois: RoIs, earlier: dict[str, Tensor]) -> dict[str, Tensor]:
        # RoIAlign repeats a map's edge, and PointRend takes what lies past it for zeros.
        padded = functional.pad(features[self.level], [1, 1, 1, 1])
        pooled = self._sample(padded, rois.boxes, rois.image_index, self.pooled)
        every = self.prediction(self.coarse(self.halve(self.narrow(pooled)))).unflatten(1, [-1, self.side, self.side])
        coarse = own_class(every, rois.labels)
        logits, points, predicted = coarse, coarse, coarse
        if self.training:
            points = self._draw(coarse.detach())
            predicted = self._predict(padded, every, rois, points)
        else:
            for step, count in enumerate(self.counts):
                side = self.side * (1 << step)
                if step > 0:
                    logits = functional.interpolate(logits[:, None], [side, side], mode="bilinear")[:, 0]
                if count > 0:
                    index = logits.flatten(1).abs().topk(count, dim=1, largest=False)[1]
                    row = ((index.float() + 0.5) / side).floor()
                    points = (torch.stack([index.float() - row * side, row], dim=2) + 0.5) / side
                    predicted = self._predict(padded, every, rois, points)
                    logits = logits.flatten(1).scatter(1, index, predicted).unflatten(1, [side, side])
        return {"masks": logits.sigmoid(), "coarse": coarse, "points": points, "point_logits": predicted}

    def _sample(self, padded: Tensor, boxes: Tensor, image_index: Tensor, side: int) -> Tensor:
        no_areas: list[float] = []
        moved, scale = boxes + self.stride, 1 / self.stride
        return pyramid_roi_align([padded], moved, image_index, [side, side], [scale], no_areas, 1, True)

    def _predict(self, padded: Tensor, every: Tensor, rois: RoIs, points: Tensor) -> Tensor:
        """[N, P] logits at `points` [N, P, 2], which are shares of their box."""
        start, count = rois.boxes[:, None, :2], points.size(1)
        places = (start + points * (rois.boxes[:, None, 2:] - start)).flatten(0, 1)
        images = rois.image_index[:, None].expand(-1, count).flatten()
        fine = self._sample(padded, torch.cat([places, places], dim=1), images, 1)
        coarse = _at(every, points)
        x = torch.cat([fine.reshape(-1, count, fine.size(1)).transpose(1, 2), coarse], dim=1)
        for layer in self.fcs:
            x = torch.cat([layer(x).relu(), coarse], dim=1) if self.repeats else layer(x).relu()
        return own_class(self.predictor(x)[:, :, None], rois.labels)[:, 0]

    def _draw(self, coarse: Tensor) -> Tensor:
        count, share, times = self.training_points
        drawn = torch.rand(coarse.size(0), int(count * times) + count, 2, device=coarse.device)
        unsure = _at(coarse[:, None], drawn[:, count:])[:, 0].abs().topk(int(count * share), 1, False)[1]
        chosen = drawn[:, count:].gather(1, unsure[:, :, None].expand(-1, -1, 2))
        return torch.cat([chosen, drawn[:, : count - unsure.size(1)]], dim=1)

    def losses(self, outputs: dict[str, Tensor], targets: dict[str, Tensor], samples: Samples) -> dict[str, Tensor]:
        true = targets["masks"][:, None]
        coarse = (functional.avg_pool2d(true, 16)[:, 0] >= 0.5).float()
        return {
            "loss_mask": _loss(outputs["coarse"], coarse, samples),
            "loss_mask_point": _loss(outputs["point_logits"], _at(true, outputs["points"])[:, 0], samples),
        }


def _at(masks: Tensor, points: Tensor) -> Tensor:
    """From [N, C, M, M] to [N, C, P]."""
    grid = 2 * points[:, None] - 1
    return functional.grid_sample(at_least_fp32(masks), grid, align_corners=False)[:, :, 0].to(masks.dtype)


def _loss(logits: Tensor, true: Tensor, samples: Samples) -> Tensor:
    losses = functional.binary_cross_entropy_with_logits(logits, true.to(logits.dtype), reduction="none")
    return (losses.flatten(1).mean(1) * samples.weights).mean()
