"""Checks a pooler's strides against the maps and the images that it is given."""

import warnings

from torch import Tensor


def check_strides(features: list[Tensor], scales: list[float], levels: list[int], image_sizes: Tensor | None) -> None:
    """A stride is wrong by a factor of 2 or more, so there is slack for backbones that round or crop.

    Reading `image_sizes` costs a sync. Without them, the maps are only compared with each other.
    """
    if max(levels) >= len(features):
        raise ValueError(f"the strides need {max(levels) + 1} feature maps, but there are {len(features)}")
    shapes = [list(features[level].shape[2:]) for level in levels]
    finest = [side / scales[0] for side in shapes[0]]
    for index, shape in enumerate(shapes):
        if not _reaches(shape, scales[index], finest) or not _reaches(
            shapes[0], scales[0], _inner(shape, scales[index])
        ):
            raise ValueError(f"{_described(shapes, scales)} would each cover an image of another size")
    if image_sizes is not None:
        largest: list[float] = image_sizes.amax(0).double().tolist()
        if not _reaches(shapes[0], scales[0], largest):
            raise ValueError(f"{_described(shapes, scales)} cover {finest} pixels, but image_sizes go up to {largest}")
        if min(finest[0] / max(largest[0], 64.0), finest[1] / max(largest[1], 64.0)) >= 2:
            warnings.warn(
                f"{_described(shapes, scales)} cover at least twice the images' height and width. Unless you pad them "
                "that much, the strides are too large",
                stacklevel=2,
            )


def _reaches(shape: list[int], scale: float, size: list[float]) -> bool:
    return 1.4 * (shape[0] + 2) / scale >= size[0] and 1.4 * (shape[1] + 2) / scale >= size[1]


def _inner(shape: list[int], scale: float) -> list[float]:
    return [(side - 1) / scale for side in shape]


def _described(shapes: list[list[int]], scales: list[float]) -> str:
    return f"with the strides {[1 / scale for scale in scales]}, maps of the sizes {shapes}"
