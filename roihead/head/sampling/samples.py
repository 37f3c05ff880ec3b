"""The RoIs that a training step has drawn, and their objects' targets."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...ops import mask_targets
from ...ops.padding import real_slots
from ..targets import GroundTruth, is_padded, require


class Samples(NamedTuple):
    """The RoIs that a stage or a branch trains on, image by image.

    A row of padding has a weight of 0, and the others share a mean of 1. So `(losses * weights).mean()` is the mean
    over the real rows. With no real row there is one of padding, so that every layer still runs.
    """

    boxes: Tensor  # [S, 4]
    image_index: Tensor  # [S] int64
    gt_index: Tensor  # [S] int64: the matched object within its image, or -1 for the background and for padding
    gt_boxes: Tensor  # [S, 4], meaningless without an object
    gt_labels: Tensor  # [S] int64, meaningless without an object
    weights: Tensor  # [S]


def candidates(proposals: Tensor, proposal_count: Tensor, gt: GroundTruth) -> Tensor:
    """[B, R + G, 4]: the proposals and then the objects' own boxes, with NaN for padding."""
    real = torch.cat([real_slots(proposal_count, proposals.size(1)), real_slots(gt.count, gt.boxes.size(1))], dim=1)
    return torch.where(real.unsqueeze(2), torch.cat([proposals.detach().float(), gt.boxes], dim=1), float("nan"))


def real_rows(match: Tensor, image_index: Tensor) -> Tensor:
    """The rows that are not padding, by image. It costs a sync."""
    order = image_index.argsort(stable=True)
    return order[match[order] >= -1]


def gather_samples(boxes: Tensor, image_index: Tensor, match: Tensor, gt: GroundTruth) -> Samples:
    """`match` [S] is each box's object, -1 for the background, or -2 for padding."""
    if boxes.size(0) == 0:
        boxes, image_index, match = boxes.new_zeros(1, boxes.size(1)), image_index.new_zeros(1), match.new_full([1], -2)
    real, has_object, slot = match >= -1, match >= 0, match.clamp(min=0)
    boxes = torch.where(real[:, None], boxes, 0.0)
    return Samples(
        boxes,
        image_index,
        match.clamp(min=-1),
        torch.where(has_object[:, None], gt.boxes[image_index, slot], boxes),
        gt.labels[image_index, slot] * has_object,
        real.float() * boxes.size(0) / real.sum().clamp(min=1),
    )


def foreground_rows(samples: Samples, images: int, most: int | None) -> Tensor:
    """Exactly those or, given how many an image has at most, that many of each image's first rows, with no sync."""
    if most is None:
        return (samples.gt_index >= 0).nonzero()[:, 0]
    return torch.arange(samples.boxes.size(0), device=samples.boxes.device).view(images, -1)[:, :most].flatten()


def foreground(samples: Samples, rows: Tensor, gt: GroundTruth) -> Samples:
    """The `foreground_rows`, of which any without an object become padding."""
    match = samples.gt_index[rows]
    return gather_samples(samples.boxes[rows], samples.image_index[rows], torch.where(match >= 0, match, -2), gt)


def into_images(values: Tensor, samples: Samples, images: int, samples_per_image: int) -> tuple[Tensor, Tensor]:
    """From the samples' `values` [S, n] to padded [B, R, n], and each sample's row there [S]."""
    image = samples.image_index.contiguous()
    row = torch.arange(image.size(0), device=image.device) - torch.searchsorted(image, image)
    padded = values.new_zeros(images, min(samples_per_image, image.size(0)), values.size(1))
    return padded.index_put([image, row], values), row


def matched(
    targets: list[dict[str, Tensor]], key: str, samples: Samples, gt: GroundTruth, shape: list[int] | None = None
) -> Tensor:
    """[S, ...]: the row of `key` for each foreground sample's object, and zeros for padding.

    With no objects at all, a row has `shape`, or else the shape that the first image's empty tensor shows.
    """
    if is_padded(targets):
        rows = targets[0][key][samples.image_index, samples.gt_index.clamp(min=0)]
    else:
        present: list[Tensor] = []
        for target in targets:
            if target["labels"].numel() > 0:
                present.append(target[key])
        if len(present) > 0:
            rows = torch.cat(present)[(gt.count.cumsum(0) - gt.count)[samples.image_index] + samples.gt_index]
        elif shape is not None:
            rows = samples.boxes.new_zeros([1] + shape)  # noqa: RUF005, since TorchScript cannot unpack
        else:
            empty = require(targets[0], key, 0)
            rows = empty.new_zeros([samples.boxes.size(0)] + list(empty.shape[1:]))  # noqa: RUF005
    return rows.masked_fill((samples.gt_index < 0).view([-1] + [1] * (rows.dim() - 1)), 0)


def matched_masks(
    targets: list[dict[str, Tensor]], key: str, samples: Samples, boxes: Tensor, size: tuple[int, int], aligned: bool
) -> Tensor:
    """[S, M, M]: each foreground sample's object's mask, within its row of `boxes`."""
    if is_padded(targets):
        masks = _as_bytes(targets[0][key])
        index = samples.image_index * masks.size(1) + samples.gt_index.clamp(min=0)
        return mask_targets(masks.flatten(0, 1), boxes, index, size, aligned)
    crops = boxes.new_zeros(boxes.size(0), size[0], size[1])
    images: list[int] = torch.where(samples.gt_index >= 0, samples.image_index, -1).tolist()
    for image, target in enumerate(targets):  # their masks differ in size, so each takes a call
        if image in images:
            start = images.index(image)
            end = start + images.count(image)
            crops[start:end] = mask_targets(
                _as_bytes(target[key]), boxes[start:end], samples.gt_index[start:end], size, aligned
            )
    return crops


def _as_bytes(masks: Tensor) -> Tensor:
    return masks if masks.dtype == torch.bool else masks.to(torch.uint8)
