"""What the ops that pool from one map share: their arguments' forms and their modules' base class.

Most of their kernels are in csrc/kernels/sampling/.
"""

from typing import TYPE_CHECKING, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from . import _library  # noqa: F401

# One number or two, as in torchvision. TorchScript knows the annotation only by this exact name.
if TYPE_CHECKING:
    _T = TypeVar("_T")
    BroadcastingList2: TypeAlias = _T | list[_T] | tuple[_T, _T]
else:
    from torch.jit.annotations import BroadcastingList2

pair = torch.nn.modules.utils._pair


def concatenate_boxes(boxes: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Joins each image's boxes [R, 4], and returns all boxes [K, 4] and their image indices [K]."""
    image_indices = [
        torch.full([image_boxes.size(0)], image, dtype=torch.int32, device=image_boxes.device)
        for image, image_boxes in enumerate(boxes)
    ]
    return torch.cat(boxes), torch.cat(image_indices)


def split_boxes(boxes: Tensor | list[Tensor], columns: int = 4) -> tuple[Tensor, Tensor]:
    """Returns the boxes [K, columns] and their image indices [K].

    As in torchvision, `boxes` is [K, 1 + columns] with the image's index first, or a list of each image's [R, columns].
    """
    if isinstance(boxes, Tensor):
        if not torch.jit.is_scripting() and (boxes.dim() != 2 or boxes.size(1) != columns + 1):
            raise ValueError(
                f"boxes must be [K, {columns + 1}] with the image's index first, or a list of [R, {columns}] for each "
                f"image, but have shape {list(boxes.shape)}"
            )
        return boxes[:, 1:], boxes[:, 0].long()
    else:
        return concatenate_boxes(boxes)


class MapPooler(nn.Module):
    """A module whose `forward` takes one map and torchvision's boxes. `RoIHead` takes any of them as a pooler."""

    def __init__(self, output_size: BroadcastingList2[int], spatial_scale: float, channels_last: bool = False) -> None:
        super().__init__()
        self.output_size = list(pair(output_size))
        self.spatial_scale = float(spatial_scale)
        self.channels_last = channels_last

    def extra_repr(self) -> str:
        settings = [name for name in vars(self) if not name.startswith("_") and name != "training"]
        return ", ".join(f"{name}={getattr(self, name)}" for name in settings)


class FirstMap(nn.Module):
    """Wraps a `MapPooler` so that a head can call it as it calls `PyramidRoIAlign`. It pools from the first map."""

    def __init__(self, pooler: MapPooler) -> None:
        super().__init__()
        self.pooler = pooler
        self.scales = [pooler.spatial_scale]
        self.levels = (0,)

    def forward(self, features: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        rois = torch.cat([image_index.float()[:, None], boxes], dim=1)
        pooled: Tensor = self.pooler(features[0], rois)
        return pooled
