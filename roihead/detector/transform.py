"""From a list of images to one padded batch, and from the batch's pixels back to each image's."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._filters import resize_bytes
from .._resize import resized_size
from ..head.box.coder import constants
from ..head.box.oriented import by_long_side, scaled
from ..ops.padding import real_slots


class Transform(nn.Module):
    """Normalises, resizes and pads.

    Args:
        min_size: the shorter side. Training draws one of these for each image, and inference takes the last.
            With 0, images keep their size.
        max_size: the limit on the longer side.
        size_multiple: a batch's height and width are padded to a multiple of this.
        fixed_size: a height and width that every image is stretched to instead.
        resize_in_training: False where the data loader has already resized.
        rounding, filter: of the resized size and pixels, as docs/export.md defines them.
        bgr: whether the backbone takes the channels in reverse. Images, means and stds are RGB all the same.

    Attributes:
        canvas: a height and width that every batch is padded to, and that an image shrinks further to fit. Or None.
        bands, value_range, tile: what an export tells its clients, as in `Predictor`. Images here are in 0..1 already.
    """

    fixed_size: tuple[int, int] | None
    canvas: tuple[int, int] | None
    bands: list[int] | None
    value_range: list[float] | None
    tile: int | None

    def __init__(
        self,
        min_size: Sequence[int],
        max_size: int,
        image_mean: Sequence[float],
        image_std: Sequence[float],
        size_multiple: int = 32,
        fixed_size: tuple[int, int] | None = None,
        resize_in_training: bool = True,
        rounding: str = "down",
        filter: str = "bilinear",
        bgr: bool = False,
    ) -> None:
        super().__init__()
        self.min_size = [int(size) for size in min_size]
        self.max_size = int(max_size)
        self.image_mean = [float(mean) for mean in image_mean]
        self.image_std = [float(std) for std in image_std]
        self.size_multiple = int(size_multiple)
        self.fixed_size = fixed_size
        self.resize_in_training = resize_in_training
        self.rounding = rounding
        self.filter = filter
        self.bgr = bgr
        self.canvas = self.bands = self.value_range = self.tile = None

    def forward(self, images: list[Tensor], normalise: bool = True) -> tuple[Tensor, list[tuple[int, int]]]:
        """Takes [C, H, W] images in 0..1. Returns the [B, C, H, W] batch, and each image's size within it."""
        if len(images) == 0:
            raise ValueError("got no images")
        sizes = [self._size_for(image, index) for index, image in enumerate(images)]
        height = -(-max([size[0] for size in sizes]) // self.size_multiple) * self.size_multiple
        width = -(-max([size[1] for size in sizes]) // self.size_multiple) * self.size_multiple
        canvas = self.canvas
        if canvas is not None:
            height, width = max(height, canvas[0]), max(width, canvas[1])
        batch = images[0].new_zeros(len(images), len(self.image_mean), height, width)
        for index, (image, size) in enumerate(zip(images, sizes)):  # noqa: B905, since TorchScript has no `strict`
            if self.filter == "bilinear":
                resized = functional.interpolate(image[None], [size[0], size[1]], mode="bilinear")[0]
            else:
                resized = resize_bytes(image, size, self.filter)
            batch[index, :, : size[0], : size[1]] = self._normalise(resized) if normalise else resized
        return batch, sizes

    def normalise_batch(self, images: Tensor, image_sizes: Tensor) -> Tensor:
        """Normalises a batch that is already resized and padded, and zeroes its padding."""
        rows, columns = real_slots(image_sizes[:, 0], images.size(2)), real_slots(image_sizes[:, 1], images.size(3))
        return torch.where(rows[:, None, :, None] & columns[:, None, None, :], self._normalise(images), 0.0)

    def _normalise(self, images: Tensor) -> Tensor:
        mean, std = constants(self.image_mean, images), constants(self.image_std, images)
        normalised = (images - mean[:, None, None]) / std[:, None, None]
        return normalised.flip(normalised.dim() - 3) if self.bgr else normalised

    def _size_for(self, image: Tensor, index: int) -> tuple[int, int]:
        channels = len(self.image_mean)
        if image.dim() != 3 or image.size(0) not in [1, channels] or image.numel() == 0:
            raise ValueError(f"image {index} must have shape [{channels}, H, W], but has {list(image.shape)}")
        if not image.is_floating_point():
            raise TypeError(f"image {index} holds integers, but must hold floats in 0..1")
        if self.training and not self.resize_in_training:
            return image.size(1), image.size(2)
        fixed_size = self.fixed_size
        if fixed_size is not None:
            return fixed_size
        choice = int(torch.randint(len(self.min_size), [1])) if self.training and len(self.min_size) > 1 else -1
        return resized_size(
            image.size(1), image.size(2), self.min_size[choice], self.max_size, self.canvas, self.rounding
        )


def rescale(values: Tensor, kind: str, source: tuple[int, int], target: tuple[int, int]) -> Tensor:
    """Moves "boxes", "oriented" boxes or "points" from an image of one height and width to one of another."""
    x, y = target[1] / source[1], target[0] / source[0]
    if kind == "oriented":
        return scaled(values, x, y)
    ratios = [x, y, x, y] if kind == "boxes" else [x, y] + [1.0] * (values.size(-1) - 2)
    return values * torch.tensor(ratios, dtype=torch.float32, device=values.device)


def resize_target(
    target: dict[str, Tensor], kinds: dict[str, str], image: int, source: tuple[int, int], size: tuple[int, int]
) -> dict[str, Tensor]:
    """A copy with its boxes and the keys in `kinds` on the resized image. Any other keys pass as they are."""
    resized = target.copy()
    if "ignore_boxes" in target and target["ignore_boxes"].numel() > 0:
        resized["ignore_boxes"] = rescale(target["ignore_boxes"], "boxes", source, size)
    if target["labels"].numel() == 0:
        return resized
    if target["boxes"].size(-1) == 5:
        resized["boxes"] = rescale(by_long_side(target["boxes"].float()), "oriented", source, size)
    else:
        resized["boxes"] = rescale(target["boxes"], "boxes", source, size)
    for key, kind in kinds.items():
        values = target[key]
        if kind == "masks":
            if values.size(-2) != source[0] or values.size(-1) != source[1]:
                raise ValueError(
                    f"image {image} is {source[0]} by {source[1]}, but its {key} have shape {list(values.shape)}"
                )
            if source[0] != size[0] or source[1] != size[1]:
                resized[key] = functional.interpolate(values.to(torch.uint8)[:, None], [size[0], size[1]])[:, 0]
        elif kind != "values":
            resized[key] = rescale(values, kind, source, size)
    return resized
