"""Turns a list of images into one padded batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._numbers import round_up
from .._resize import resized_size
from ..head.tensors import constant_vector
from ..head.torchvision_names import TRANSFORM, refuse_torchvision_name
from ..ops import resize_frames
from ..ops.padding import real_slots
from ..structures.kinds import kind_named

_DRY_RUN_SIDE = 256  # an image with this side is large enough to show a backbone's strides


class Transform(nn.Module):
    """Normalises, resizes and pads.

    Args:
        min_size: the choices for an image's shorter side. Training draws one choice for each image, and inference takes
            the last. With a choice of 0, images keep their size.
        max_size: the limit on the longer side.
        size_multiple: a batch's height and width are padded to a multiple of this.
        fixed_size: a height and width that every image is stretched to instead.
        resize_in_training: False where the data loader has already resized.
        rounding, filter: how the resized size is rounded, and how pixels are interpolated. docs/export.md defines the
            choices.
        bgr: whether the backbone takes the channels in reverse order. The images, `image_mean` and `image_std` are
            still given as RGB.
        image_mean, image_std: the statistics that normalise each channel.

    Attributes:
        canvas: a height and width that every batch is padded to, and that an image shrinks further to fit. Or None.
        bands, value_range, tile: settings as in `Predictor`, which an exported file records for the programs that run
            it. The transform itself does not use them, since its images are already in 0..1.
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
        self.min_size = list(min_size)
        self.max_size = int(max_size)
        self.image_mean = list(image_mean)
        self.image_std = list(image_std)
        self.size_multiple = int(size_multiple)
        self.fixed_size = fixed_size
        self.resize_in_training = resize_in_training
        self.rounding = rounding
        self.filter = filter
        self.bgr = bgr
        self.canvas = None
        self.bands = None
        self.value_range = None
        self.tile = None
        self.is_from_torchvision = False

    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) is Transform:  # a subclass may give any name a meaning
            refuse_torchvision_name("transform.", name, TRANSFORM)
        if name == "fixed_size" and value and value[0] != value[1] and getattr(self, "is_from_torchvision", False):
            raise ValueError(
                "transform.fixed_size is a width and a height in torchvision, but a height and a width here. Set it on "
                "the torchvision model before roihead.convert"
            )
        # torchvision takes tuples, arrays and tensors for these. A script needs lists.
        if name == "min_size":
            value = [int(size) for size in torch.as_tensor(value, device="cpu").flatten().tolist()]
        elif name in ("image_mean", "image_std"):
            value = torch.as_tensor(value, dtype=torch.float64, device="cpu").flatten().tolist()
        super().__setattr__(name, value)

    def forward(self, images: list[Tensor], normalise: bool = True) -> tuple[Tensor, list[tuple[int, int]]]:
        """Takes [C, H, W] images in 0..1. Returns the [B, C, H, W] batch, and each image's size within it."""
        if len(images) == 0:
            raise ValueError("got no images")
        sizes = [self._size_for(image, index) for index, image in enumerate(images)]
        height = round_up(max([size[0] for size in sizes]), self.size_multiple)
        width = round_up(max([size[1] for size in sizes]), self.size_multiple)
        if self.training and not self.resize_in_training:
            width = self.training_width(len(images), height, width)
        canvas = self.canvas
        if canvas is not None:
            height = max(height, canvas[0])
            width = max(width, canvas[1])
        batch = images[0].new_zeros(len(images), len(self.image_mean), height, width)
        for index, image in enumerate(images):
            size = sizes[index]
            resized = self._resize(image, size)
            batch[index, :, : size[0], : size[1]] = self._normalise(resized) if normalise else resized
        return batch, sizes

    def training_width(self, batch_size: int, height: int, width: int) -> int:
        """Returns a padded batch's width, doubled if its coarsest map would give a BatchNorm only one value."""
        has_one_cell = batch_size == 1 and max(height, width) <= self.size_multiple
        return 2 * width if has_one_cell else width

    def normalise_batch(self, images: Tensor, image_sizes: Tensor) -> Tensor:
        """Normalises a batch that is already resized and padded, and zeroes its padding."""
        is_real_row = real_slots(image_sizes[:, 0], images.size(2))
        is_real_column = real_slots(image_sizes[:, 1], images.size(3))
        is_real = is_real_row[:, None, :, None] & is_real_column[:, None, None, :]
        return torch.where(is_real, self._normalise(images), 0.0)

    def blank_batch(self) -> Tensor:
        """Returns a small batch on the CPU that the backbone takes, for a dry run."""
        if self.fixed_size:
            height, width = self.fixed_size
        elif self.min_size == [self.max_size]:  # the backbone may be made for that one size
            height = width = self.max_size
        else:
            height = width = _DRY_RUN_SIDE
        size = round_up(height, self.size_multiple), round_up(width, self.size_multiple)
        return torch.zeros(1, len(self.image_mean), *size, dtype=torch.float32, device="cpu")

    def _resize(self, image: Tensor, size: tuple[int, int]) -> Tensor:
        """Resizes one image. The filters that work in bytes pass no gradient."""
        if image.size(1) == size[0] and image.size(2) == size[1]:
            return image
        if self.filter == "bilinear":
            return functional.interpolate(image[None], [size[0], size[1]], mode="bilinear")[0]
        frames = image.detach().permute(1, 2, 0)[None]
        resized, _, _ = resize_frames(frames, size=size, size_multiple=1, filter=self.filter, white=1.0)
        return resized[0].to(image.dtype)

    def _normalise(self, images: Tensor) -> Tensor:
        """Normalises one image or a batch."""
        mean = constant_vector(self.image_mean, images)
        std = constant_vector(self.image_std, images)
        normalised = (images - mean[:, None, None]) / std[:, None, None]
        channel_axis = normalised.dim() - 3
        return normalised.flip(channel_axis) if self.bgr else normalised

    def _size_for(self, image: Tensor, index: int) -> tuple[int, int]:
        """Checks an image, and returns the height and width to resize it to."""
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
        min_size = self.min_size[-1]
        if self.training and len(self.min_size) > 1:
            min_size = self.min_size[int(torch.randint(len(self.min_size), [1]))]
        return resized_size(image.size(1), image.size(2), min_size, self.max_size, self.canvas, self.rounding)


def stretch_factors(old_size: tuple[int, int], new_size: tuple[int, int]) -> tuple[float, float]:
    """Returns the factors along x and y that lead from one height and width to another."""
    return new_size[1] / old_size[1], new_size[0] / old_size[0]


def rescale(values: Tensor, kind: str, old_size: tuple[int, int], new_size: tuple[int, int]) -> Tensor:
    """Moves values of this kind from an image of one height and width to one of another. Scripts use `Rescaler`."""
    x, y = stretch_factors(old_size, new_size)
    result: Tensor = kind_named(kind).scale(values, x, y)
    return result
