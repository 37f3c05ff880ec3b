"""The ops that pool from one map, a region at a time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .roi_align import interpolate, sample_positions


def _each_region(
    regions: Tensor,
    image_index: Tensor,
    features: Tensor,
    shape: tuple[int, ...],
    pool: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    real = torch.promote_types(features.dtype, torch.float32)
    maps, regions = features.to(real), regions.to(real)
    # Starting from empty sums gives both a gradient, of zero if nothing else reaches them.
    pooled = maps.new_zeros(len(regions), *shape) + maps[:0].sum() + regions[:0].sum()
    for row, region in enumerate(regions):
        if region.isfinite().all():
            pooled[row] = pool(maps[image_index[row]], region)
    return pooled.to(features.dtype)


def _grid_samples(image: Tensor, box: Tensor, height: int, width: int, sampling_ratio: int, aligned: bool) -> Tensor:
    """[C, height, width, samples], with one zero where a bin has none."""
    y = sample_positions(box[1], box[3], height, sampling_ratio, aligned)
    x = sample_positions(box[0], box[2], width, sampling_ratio, aligned)
    return _or_zero(interpolate(image, y[:, None, :, None], x[None, :, None, :]).flatten(3))


def _or_zero(samples: Tensor) -> Tensor:
    return samples if samples.size(-1) else functional.pad(samples, (0, 1))


def _own_channels(pooled: Tensor) -> Tensor:
    """From [C * bins, height, width] to [C, height, width], each bin from its own channels."""
    _, height, width = pooled.shape
    return pooled.reshape(-1, height * width, height * width).diagonal(dim1=1, dim2=2).reshape(-1, height, width)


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
    def pool(image: Tensor, box: Tensor) -> Tensor:
        return (
            _grid_samples(image, box * spatial_scale, output_height, output_width, sampling_ratio, aligned)
            .max(3)
            .values
        )

    return _each_region(boxes, image_index, features, (features.size(1), output_height, output_width), pool)


def ps_roi_align(
    boxes: Tensor,
    image_index: Tensor,
    features: Tensor,
    output_height: int,
    output_width: int,
    spatial_scale: float,
    sampling_ratio: int,
) -> Tensor:
    def pool(image: Tensor, box: Tensor) -> Tensor:
        return _own_channels(
            _grid_samples(image, box * spatial_scale, output_height, output_width, sampling_ratio, True).mean(3)
        )

    return _each_region(
        boxes,
        image_index,
        features,
        (features.size(1) // output_height // output_width, output_height, output_width),
        pool,
    )


def _pixel_bins(
    image: Tensor, box: Tensor, height: int, width: int, extra: int, reduce: Callable[[Tensor], Tensor]
) -> Tensor:
    x1, y1, x2, y2 = box.sign() * (box.abs() + 0.5).floor()

    def spans(start: Tensor, end: Tensor, bins: int, size: int) -> list[slice]:
        edges = torch.arange(bins + 1) * ((end - start + extra).clamp(min=1) / bins).unsqueeze(0)
        first, past = (
            (edge + start).clamp(0, size - 1 + extra).long() for edge in (edges[:-1].floor(), edges[1:].ceil())
        )
        return list(map(slice, first.tolist(), past.tolist()))

    bins = [
        reduce(_or_zero(image[:, rows, columns].flatten(1)))
        for rows in spans(y1, y2, height, image.size(1))
        for columns in spans(x1, x2, width, image.size(2))
    ]
    return torch.stack(bins, dim=1).reshape(-1, height, width)


def roi_pool(
    boxes: Tensor, image_index: Tensor, features: Tensor, output_height: int, output_width: int, spatial_scale: float
) -> Tensor:
    def pool(image: Tensor, box: Tensor) -> Tensor:
        return _pixel_bins(
            image, box * spatial_scale, output_height, output_width, 1, lambda pixels: pixels.max(1).values
        )

    return _each_region(boxes, image_index, features, (features.size(1), output_height, output_width), pool)


def ps_roi_pool(
    boxes: Tensor, image_index: Tensor, features: Tensor, output_height: int, output_width: int, spatial_scale: float
) -> Tensor:
    def pool(image: Tensor, box: Tensor) -> Tensor:
        return _own_channels(
            _pixel_bins(image, box * spatial_scale, output_height, output_width, 0, lambda pixels: pixels.mean(1))
        )

    return _each_region(
        boxes,
        image_index,
        features,
        (features.size(1) // output_height // output_width, output_height, output_width),
        pool,
    )


def legacy_roi_align(
    boxes: Tensor,
    image_index: Tensor,
    features: Tensor,
    output_height: int,
    output_width: int,
    spatial_scale: float,
    takes_max: bool,
) -> Tensor:
    def along(image: Tensor, axis: int, start: Tensor, end: Tensor, bins: int) -> Tensor:
        """Interpolates one axis at bins + 1 points, extrapolating past the last pixel's centre."""
        size, lines = image.size(axis), image.movedim(axis, -1)
        at = torch.arange(bins + 1).to(start) * ((end - start + 1).clamp(min=0) / bins) + start
        low = at.clamp(0, max(size - 2, 0)).long()
        values = lines[..., low] * (1 - (at - low)) + lines[..., (low + 1).clamp(max=size - 1)] * (at - low)
        return torch.where((at >= 0) & (at < size), values, 0).movedim(-1, axis)

    def pool(image: Tensor, box: Tensor) -> Tensor:
        x1, y1, x2, y2 = box * spatial_scale
        points = along(along(image, 1, y1, y2, output_height), 2, x1, x2, output_width)
        return functional.max_pool2d(points, 2, 1) if takes_max else functional.avg_pool2d(points, 2, 1)

    return _each_region(boxes, image_index, features, (features.size(1), output_height, output_width), pool)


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
    def pool(image: Tensor, box: Tensor) -> Tensor:
        centre, size = box[:2] * spatial_scale - 0.5 * aligned, box[2:4] * spatial_scale
        width, height = size if aligned else size.clamp(min=1)
        angle = (box[4].fmod(360) * (math.pi / 180) if degrees else box[4]) * (1 if clockwise else -1)
        down = sample_positions(0.5 - height / 2, 0.5 + height / 2, output_height, sampling_ratio, True)[
            :, None, :, None
        ]
        across = sample_positions(0.5 - width / 2, 0.5 + width / 2, output_width, sampling_ratio, True)[
            None, :, None, :
        ]
        y, x = (
            across * angle.sin() + down * angle.cos() + centre[1],
            across * angle.cos() - down * angle.sin() + centre[0],
        )
        return _or_zero(interpolate(image, y, x).flatten(3)).mean(3)

    return _each_region(boxes, image_index, features, (features.size(1), output_height, output_width), pool)


def affine_crop(
    theta: Tensor, image_index: Tensor, features: Tensor, output_height: int, output_width: int, align_corners: bool
) -> Tensor:
    shape = (features.size(1), output_height, output_width)

    def pool(image: Tensor, matrix: Tensor) -> Tensor:
        grid = functional.affine_grid(matrix[None], [1, *shape], align_corners)
        return functional.grid_sample(image[None], grid, align_corners=align_corners)[0]

    return _each_region(theta, image_index, features, shape, pool)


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
    def pool(image: Tensor, region: Tensor) -> Tensor:
        x1, y1, x2, y2 = region[:4] * spatial_scale
        across, down = region[4:].view(2, output_height, output_width, 1)

        def positions(low: Tensor, high: Tensor, bin_index: Tensor, offset: Tensor) -> Tensor:
            """[height, width, samples]."""
            start = low - 0.5
            extent = high - 0.5 - start
            bin_size = extent / len(bin_index)
            samples = sampling_ratio or max(math.ceil(bin_size.detach()), 0)
            within = (torch.arange(samples).to(low) + 0.5) * bin_size / max(samples, 1)
            return start + gamma * extent * offset + bin_index * bin_size + within

        y = positions(y1, y2, torch.arange(output_height).to(y1)[:, None, None], down)
        x = positions(x1, x2, torch.arange(output_width).to(x1)[:, None], across)
        return _or_zero(interpolate(image, y[..., None], x[:, :, None]).flatten(3)).mean(3)

    # A bin whose offset is not finite is off the map.
    moves = offsets.isfinite().all(1, keepdim=True)
    regions = torch.cat([boxes.detach(), torch.where(moves, offsets, 0).flatten(1)], dim=1)
    pooled = _each_region(regions, image_index, features, (features.size(1), output_height, output_width), pool)
    return torch.where(moves, pooled, 0)


def prroi_pool(
    boxes: Tensor, image_index: Tensor, features: Tensor, output_height: int, output_width: int, spatial_scale: float
) -> Tensor:
    def weights(start: Tensor, end: Tensor, bins: int, size: int) -> Tensor:
        """[bins, size]: the mean over each bin of each pixel's tent, from its integral. Thin bins need float64."""
        edges = (start + torch.arange(bins + 1).to(start) * ((end - start) / bins)).double()[:, None]
        reach = (edges - torch.arange(size)).clamp(-1, 1)
        lengths = edges.diff(dim=0)
        return (reach - reach * reach.abs() / 2).diff(dim=0) / torch.where(lengths > 0, lengths, math.inf)

    def pool(image: Tensor, box: Tensor) -> Tensor:
        x1, y1, x2, y2 = box * spatial_scale
        rows, columns = weights(y1, y2, output_height, image.size(1)), weights(x1, x2, output_width, image.size(2))
        return (rows @ image.double() @ columns.T).to(image.dtype)

    return _each_region(boxes, image_index, features, (features.size(1), output_height, output_width), pool)
