"""The ops that pool from one map [B, C, H, W], an RoI at a time. Each returns [K, channels, height, width].

The functions in ops/pooling.py, ops/legacy.py, ops/rotated.py, ops/affine.py, ops/deformable.py and ops/precise.py
document the arguments.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .roi_align import differentiable_zeros, interpolate, sample_positions, samples_per_axis


def roi_align_max(
    boxes: Tensor,
    image_index: Tensor,
    features: Tensor,
    output_height: int,
    output_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Takes the maximum of a grid of bilinear samples in each bin."""

    def pool(image: Tensor, box: Tensor) -> Tensor:
        samples = _bin_samples(image, box * spatial_scale, output_height, output_width, sampling_ratio, aligned)
        return samples.max(3).values

    return _pool_each_roi(boxes, image_index, features, (features.size(1), output_height, output_width), pool)


def ps_roi_align(
    boxes: Tensor,
    image_index: Tensor,
    features: Tensor,
    output_height: int,
    output_width: int,
    spatial_scale: float,
    sampling_ratio: int,
) -> Tensor:
    """Takes the mean of a grid of bilinear samples in each bin, from that bin's channels."""

    def pool(image: Tensor, box: Tensor) -> Tensor:
        samples = _bin_samples(image, box * spatial_scale, output_height, output_width, sampling_ratio, aligned=True)
        return _position_sensitive(samples.mean(3))

    channels = features.size(1) // (output_height * output_width)
    return _pool_each_roi(boxes, image_index, features, (channels, output_height, output_width), pool)


def roi_pool(
    boxes: Tensor, image_index: Tensor, features: Tensor, output_height: int, output_width: int, spatial_scale: float
) -> Tensor:
    """Takes the maximum of the pixels in each bin."""

    def pool(image: Tensor, box: Tensor) -> Tensor:
        bins = _bin_pixels(image, box * spatial_scale, output_height, output_width, includes_end=True)
        maxima = torch.stack([pixels.max(1).values for pixels in bins], dim=1)
        return maxima.reshape(-1, output_height, output_width)

    return _pool_each_roi(boxes, image_index, features, (features.size(1), output_height, output_width), pool)


def ps_roi_pool(
    boxes: Tensor, image_index: Tensor, features: Tensor, output_height: int, output_width: int, spatial_scale: float
) -> Tensor:
    """Takes the mean of the pixels in each bin, from that bin's channels."""

    def pool(image: Tensor, box: Tensor) -> Tensor:
        bins = _bin_pixels(image, box * spatial_scale, output_height, output_width, includes_end=False)
        means = torch.stack([pixels.mean(1) for pixels in bins], dim=1)
        return _position_sensitive(means.reshape(-1, output_height, output_width))

    channels = features.size(1) // (output_height * output_width)
    return _pool_each_roi(boxes, image_index, features, (channels, output_height, output_width), pool)


def legacy_roi_align(
    boxes: Tensor,
    image_index: Tensor,
    features: Tensor,
    output_height: int,
    output_width: int,
    spatial_scale: float,
    takes_max: bool,
) -> Tensor:
    """Samples the bins' corners, and takes the mean or the maximum of each bin's four."""

    def sample_axis(image: Tensor, axis: int, start: Tensor, end: Tensor, bins: int) -> Tensor:
        """Interpolates one axis at bins + 1 points, extrapolating past the last pixel's centre."""
        size = image.size(axis)
        bin_size = (end - start + 1).clamp(min=0) / bins
        position = torch.arange(bins + 1).to(start) * bin_size + start
        low = position.clamp(0, max(size - 2, 0)).long()
        high = (low + 1).clamp(max=size - 1)
        high_weight = position - low
        lines = image.movedim(axis, -1)
        values = lines[..., low] * (1 - high_weight) + lines[..., high] * high_weight
        is_inside = (position >= 0) & (position < size)
        return torch.where(is_inside, values, 0).movedim(-1, axis)

    def pool(image: Tensor, box: Tensor) -> Tensor:
        x1, y1, x2, y2 = box * spatial_scale
        rows = sample_axis(image, 1, y1, y2, output_height)
        corners = sample_axis(rows, 2, x1, x2, output_width)
        if takes_max:
            return functional.max_pool2d(corners, kernel_size=2, stride=1)
        return functional.avg_pool2d(corners, kernel_size=2, stride=1)

    return _pool_each_roi(boxes, image_index, features, (features.size(1), output_height, output_width), pool)


def roi_align_rotated(
    boxes: Tensor,
    image_index: Tensor,
    features: Tensor,
    output_height: int,
    output_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    degrees: bool,
    clockwise: bool,
) -> Tensor:
    """Takes the mean of a grid of bilinear samples in each bin, with the grid rotated about the box's centre."""

    def positions_from_centre(extent: Tensor, bins: int) -> Tensor:
        # Aligned sampling subtracts 0.5 from both ends. Adding 0.5 first leaves the positions centred on 0.
        return sample_positions(0.5 - extent / 2, 0.5 + extent / 2, bins, sampling_ratio, aligned=True)

    def pool(image: Tensor, box: Tensor) -> Tensor:
        offset = 0.5 if aligned else 0.0
        centre_x, centre_y = box[:2] * spatial_scale - offset
        size = box[2:4] * spatial_scale
        width, height = size if aligned else size.clamp(min=1)
        angle = box[4].fmod(360) * (math.pi / 180) if degrees else box[4]
        if not clockwise:
            angle = -angle
        box_y = positions_from_centre(height, output_height)[:, None, :, None]
        box_x = positions_from_centre(width, output_width)[None, :, None, :]
        y = box_x * angle.sin() + box_y * angle.cos() + centre_y
        x = box_x * angle.cos() - box_y * angle.sin() + centre_x
        return _zero_if_empty(interpolate(image, y, x).flatten(3)).mean(3)

    return _pool_each_roi(boxes, image_index, features, (features.size(1), output_height, output_width), pool)


def affine_crop(
    theta: Tensor, image_index: Tensor, features: Tensor, output_height: int, output_width: int, align_corners: bool
) -> Tensor:
    """Crops through each matrix of `theta` [K, 2, 3], with `affine_grid` and `grid_sample`."""
    shape = (features.size(1), output_height, output_width)

    def pool(image: Tensor, matrix: Tensor) -> Tensor:
        grid = functional.affine_grid(matrix[None], [1, *shape], align_corners)
        return functional.grid_sample(image[None], grid, align_corners=align_corners)[0]

    return _pool_each_roi(theta, image_index, features, shape, pool)


def deform_roi_pool(
    boxes: Tensor,
    image_index: Tensor,
    offsets: Tensor,
    features: Tensor,
    output_height: int,
    output_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> Tensor:
    """Takes the mean of a grid of bilinear samples in each bin, once `offsets` [K, 2, height, width] have moved it."""

    def moved_positions(low: Tensor, high: Tensor, bin_index: Tensor, offset: Tensor) -> Tensor:
        """Returns every bin's positions [height, width, samples] along one axis."""
        start = low - 0.5
        extent = high - 0.5 - start
        bin_size = extent / len(bin_index)
        num_samples = samples_per_axis(bin_size, sampling_ratio)
        within_bin = (torch.arange(num_samples).to(low) + 0.5) * bin_size / max(num_samples, 1)
        return start + gamma * extent * offset + bin_index * bin_size + within_bin

    def pool(image: Tensor, box_and_offsets: Tensor) -> Tensor:
        x1, y1, x2, y2 = box_and_offsets[:4] * spatial_scale
        offset_x, offset_y = box_and_offsets[4:].view(2, output_height, output_width, 1)
        y = moved_positions(y1, y2, torch.arange(output_height).to(y1)[:, None, None], offset_y)
        x = moved_positions(x1, x2, torch.arange(output_width).to(x1)[:, None], offset_x)
        return _zero_if_empty(interpolate(image, y[:, :, :, None], x[:, :, None, :]).flatten(3)).mean(3)

    # A bin whose offset is not finite pools to zero, and leaves the box's other bins alone.
    is_finite = offsets.isfinite().all(1, keepdim=True)
    # `_pool_each_roi` passes one row for each RoI, so a box's offsets are appended to the box.
    rois = torch.cat([boxes.detach(), torch.where(is_finite, offsets, 0).flatten(1)], dim=1)
    pooled = _pool_each_roi(rois, image_index, features, (features.size(1), output_height, output_width), pool)
    return torch.where(is_finite, pooled, 0)


def prroi_pool(
    boxes: Tensor, image_index: Tensor, features: Tensor, output_height: int, output_width: int, spatial_scale: float
) -> Tensor:
    """Takes the exact mean of the bilinearly interpolated map over each bin."""

    def pixel_weights(start: Tensor, end: Tensor, bins: int, size: int) -> Tensor:
        """Returns each pixel's weight in each bin [bins, size], along one axis.

        Interpolation spreads a pixel by the tent max(1 - |distance|, 0), so the weight is the tent's mean over the bin.
        """
        edges = start + torch.arange(bins + 1).to(start) * ((end - start) / bins)
        edges = edges.double()[:, None]  # thin bins need float64
        distance = (edges - torch.arange(size)).clamp(-1, 1)
        tent_integral = distance - distance * distance.abs() / 2  # the integral of the tent from 0 to `distance`
        bin_sizes = edges.diff(dim=0)
        return tent_integral.diff(dim=0) / torch.where(bin_sizes > 0, bin_sizes, math.inf)  # an empty bin gets zeros

    def pool(image: Tensor, box: Tensor) -> Tensor:
        x1, y1, x2, y2 = box * spatial_scale
        row_weights = pixel_weights(y1, y2, output_height, image.size(1))
        column_weights = pixel_weights(x1, x2, output_width, image.size(2))
        return (row_weights @ image.double() @ column_weights.T).to(image.dtype)

    return _pool_each_roi(boxes, image_index, features, (features.size(1), output_height, output_width), pool)


def _pool_each_roi(
    rois: Tensor,
    image_index: Tensor,
    features: Tensor,
    shape: tuple[int, int, int],
    pool: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Stacks `pool(image, roi)`, each of this `shape`, in at least float32. An RoI that is not finite gets zeros."""
    dtype = torch.promote_types(features.dtype, torch.float32)
    maps = features.to(dtype)
    rois = rois.to(dtype)
    pooled = differentiable_zeros((len(rois), *shape), [maps, rois])
    for index, roi in enumerate(rois):
        if roi.isfinite().all():
            pooled[index] = pool(maps[image_index[index]], roi)
    return pooled.to(features.dtype)


def _bin_samples(image: Tensor, box: Tensor, height: int, width: int, sampling_ratio: int, aligned: bool) -> Tensor:
    """Returns each bin's bilinear samples [C, height, width, samples]."""
    x1, y1, x2, y2 = box
    y = sample_positions(y1, y2, height, sampling_ratio, aligned)
    x = sample_positions(x1, x2, width, sampling_ratio, aligned)
    return _zero_if_empty(interpolate(image, y[:, None, :, None], x[None, :, None, :]).flatten(3))


def _bin_pixels(image: Tensor, box: Tensor, height: int, width: int, includes_end: bool) -> list[Tensor]:
    """Returns each bin's pixels [C, pixels], row by row.

    With `includes_end`, as in RoIPool, the row y2 and the column x2 belong to the box. Without it, as in PSRoIPool,
    they do not, and the last row and column of the map are never read either.
    """
    x1, y1, x2, y2 = box.sign() * (box.abs() + 0.5).floor()  # halves round away from zero
    end_pixels = 1 if includes_end else 0

    def bin_slices(start: Tensor, end: Tensor, bins: int, size: int) -> list[slice]:
        bin_size = (end - start + end_pixels).clamp(min=1) / bins
        edges = torch.arange(bins + 1).to(bin_size) * bin_size
        max_stop = size - 1 + end_pixels
        starts = (edges[:-1].floor() + start).clamp(0, max_stop).long().tolist()
        stops = (edges[1:].ceil() + start).clamp(0, max_stop).long().tolist()
        return [slice(first, stop) for first, stop in zip(starts, stops, strict=True)]

    return [
        _zero_if_empty(image[:, rows, columns].flatten(1))
        for rows in bin_slices(y1, y2, height, image.size(1))
        for columns in bin_slices(x1, x2, width, image.size(2))
    ]


def _zero_if_empty(samples: Tensor) -> Tensor:
    """Appends one sample of zero if the last axis has no samples, so that a mean or a maximum over it is 0."""
    if samples.size(-1) == 0:
        return functional.pad(samples, (0, 1))
    return samples


def _position_sensitive(pooled: Tensor) -> Tensor:
    """Reduces [C * bins, height, width] to [C, height, width]: bin b of channel c comes from channel c * bins + b."""
    _, height, width = pooled.shape
    bins = height * width
    # After the reshape, axis 1 is the bin that a channel serves and axis 2 is the bin that was pooled.
    return pooled.reshape(-1, bins, bins).diagonal(dim1=1, dim2=2).reshape(-1, height, width)
