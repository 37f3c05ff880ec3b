"""The RoIs that a training step has drawn, and their objects' targets."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...ops import mask_targets
from ...ops.padding import real_slots
from ..packed_masks import cells_key, crop_packed_masks, is_packed, pages_key
from ..targets import GroundTruth, is_padded, objects_with_masks, require


class Samples(NamedTuple):
    """The RoIs that a stage or a branch trains on, image by image.

    A row of padding has a weight of 0. The real rows have equal weights, scaled so that the mean of all weights is 1.
    So `(losses * weights).mean()` is the mean loss of the real rows. If no row is real, there is one row of padding, so
    that every layer still runs.
    """

    boxes: Tensor  # [S, 4]
    image_index: Tensor  # [S] int64
    gt_index: Tensor  # [S] int64: the matched object within its image, or -1 for the background and for padding
    gt_boxes: Tensor  # [S, 4], meaningless without an object
    gt_labels: Tensor  # [S] int64, meaningless without an object
    weights: Tensor  # [S]


def candidate_boxes(proposals: Tensor, proposal_count: Tensor, gt: GroundTruth) -> Tensor:
    """Returns [B, R + G, 4]: the proposals and then the objects' boxes, with NaN for padding."""
    is_real = torch.cat([real_slots(proposal_count, proposals.size(1)), real_slots(gt.count, gt.boxes.size(1))], dim=1)
    boxes = torch.cat([proposals.detach().float(), gt.boxes], dim=1)
    return torch.where(is_real.unsqueeze(2), boxes, float("nan"))


def real_rows(match: Tensor, image_index: Tensor) -> Tensor:
    """Returns the indices of the rows that are not padding, sorted by image. It costs a sync.

    `match` [S] is each row's object, -1 for the background, or -2 for padding.
    """
    order = image_index.argsort(stable=True)
    return order[match[order] >= -1]


def gather_samples(boxes: Tensor, image_index: Tensor, match: Tensor, gt: GroundTruth) -> Samples:
    """Makes `Samples` of `boxes`. `match` [S] is each box's object, -1 for the background, or -2 for padding."""
    if boxes.size(0) == 0:  # one row of padding, so that every layer still runs
        boxes = boxes.new_zeros(1, boxes.size(1))
        image_index = image_index.new_zeros(1)
        match = match.new_full([1], -2)
    is_real = match >= -1
    has_object = match >= 0
    gt_slot = match.clamp(min=0)
    boxes = torch.where(is_real[:, None], boxes, 0.0)
    gt_boxes = torch.where(has_object[:, None], gt.boxes[image_index, gt_slot], boxes)
    gt_labels = torch.where(has_object, gt.labels[image_index, gt_slot], 0)
    weights = is_real.float() * boxes.size(0) / is_real.sum().clamp(min=1)
    return Samples(boxes, image_index, match.clamp(min=-1), gt_boxes, gt_labels, weights)


def foreground_rows(samples: Samples, num_images: int, max_per_image: int | None) -> Tensor:
    """Returns the indices of the rows that hold the foreground samples.

    If `max_per_image` is None, exactly the foreground rows are returned, at the cost of a sync. Otherwise the first
    `max_per_image` rows of each image are returned, with no sync, and some may not be foreground. For that the samples
    must be padded as `Sampler.forward` pads them: equally many rows for each image, with the foreground first.
    """
    if max_per_image is None:
        return (samples.gt_index >= 0).nonzero()[:, 0]
    all_rows = torch.arange(samples.boxes.size(0), device=samples.boxes.device)
    return all_rows.view(num_images, -1)[:, :max_per_image].flatten()


def foreground_samples(samples: Samples, rows: Tensor, gt: GroundTruth) -> Samples:
    """Selects the `rows` that `foreground_rows` gave. A row that has no object becomes padding, with a match of -2."""
    match = samples.gt_index[rows]
    return gather_samples(samples.boxes[rows], samples.image_index[rows], torch.where(match >= 0, match, -2), gt)


def samples_with_masks(samples: Samples, targets: list[dict[str, Tensor]], gt: GroundTruth) -> Samples:
    """Returns the same rows, with a weight of 0 for each whose object has no mask. It costs no sync."""
    has_masks = objects_with_masks(targets, gt.labels.size(1), samples.boxes.device)
    if has_masks is None:
        return samples
    is_trained = (has_masks[samples.image_index, samples.gt_index.clamp(min=0)] != 0) & (samples.gt_index >= 0)
    weights = is_trained.float() * is_trained.size(0) / is_trained.sum().clamp(min=1)
    return Samples(samples.boxes, samples.image_index, samples.gt_index, samples.gt_boxes, samples.gt_labels, weights)


def pad_by_image(values: Tensor, samples: Samples, num_images: int, max_per_image: int) -> tuple[Tensor, Tensor]:
    """Returns the samples' `values` [S, n] as padded [B, R, n], and each sample's row there [S]."""
    image_index = samples.image_index.contiguous()
    # The samples are sorted by image, so searching for a sample's image finds the first sample of that image.
    first_of_image = torch.searchsorted(image_index, image_index)
    row = torch.arange(image_index.size(0), device=image_index.device) - first_of_image
    padded = values.new_zeros(num_images, min(max_per_image, image_index.size(0)), values.size(1))
    return padded.index_put([image_index, row], values), row


def gather_targets(
    targets: list[dict[str, Tensor]], key: str, samples: Samples, gt: GroundTruth, row_shape: list[int] | None = None
) -> Tensor:
    """Returns [S, ...]: the row of `key` for each foreground sample's object, and zeros for padding.

    If the batch has no objects, no row shows the shape to return. The shape is then `row_shape` if that is given, and
    is otherwise read from the first image's empty tensor.
    """
    if is_padded(targets):
        rows = targets[0][key][samples.image_index, samples.gt_index.clamp(min=0)]
    else:
        by_image: list[Tensor] = []
        for target in targets:
            if target["labels"].numel() > 0:
                by_image.append(target[key])
        if len(by_image) > 0:
            first_of_image = gt.count.cumsum(0) - gt.count
            rows = torch.cat(by_image)[first_of_image[samples.image_index] + samples.gt_index]
        elif row_shape is not None:
            rows = samples.boxes.new_zeros([1] + row_shape)  # noqa: RUF005, since TorchScript cannot unpack
        else:
            empty = require(targets[0], key, 0)
            rows = empty.new_zeros([samples.boxes.size(0)] + list(empty.shape[1:]))  # noqa: RUF005
    broadcast_shape = [-1] + [1] * (rows.dim() - 1)
    return rows.masked_fill((samples.gt_index < 0).view(broadcast_shape), 0)


def crop_target_masks(
    targets: list[dict[str, Tensor]], key: str, samples: Samples, boxes: Tensor, size: tuple[int, int], aligned: bool
) -> Tensor:
    """Returns [S, M, M]: the mask of each foreground sample's object, cropped to its row of `boxes`."""
    if is_padded(targets):
        if is_packed(targets[0], key):
            cells = targets[0][cells_key(key)][samples.image_index, samples.gt_index.clamp(min=0)]
            return crop_packed_masks(targets[0][pages_key(key)], cells, boxes, size, aligned)
        masks = _as_bytes(targets[0][key])
        index = samples.image_index * masks.size(1) + samples.gt_index.clamp(min=0)
        return mask_targets(masks.flatten(0, 1), boxes, index, size, aligned)
    crops = boxes.new_zeros(boxes.size(0), size[0], size[1])
    image_of_sample: list[int] = torch.where(samples.gt_index >= 0, samples.image_index, -1).tolist()
    # The images' masks differ in size, so each image needs its own call. An image's samples are consecutive rows.
    for image, target in enumerate(targets):
        if image in image_of_sample:
            start = image_of_sample.index(image)
            end = start + image_of_sample.count(image)
            gt_index = samples.gt_index[start:end]
            if is_packed(target, key):
                cells = target[cells_key(key)][gt_index]
                crops[start:end] = crop_packed_masks(target[pages_key(key)], cells, boxes[start:end], size, aligned)
            else:
                crops[start:end] = mask_targets(_as_bytes(target[key]), boxes[start:end], gt_index, size, aligned)
    return crops


def _as_bytes(masks: Tensor) -> Tensor:
    """Returns the masks with one byte for each pixel, as `mask_targets` needs them."""
    return masks if masks.dtype == torch.bool else masks.to(torch.uint8)
