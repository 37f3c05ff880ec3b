"""What the ops that pool from one map share: their arguments' forms and their modules' base."""

from typing import TYPE_CHECKING, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from . import _library  # noqa: F401

# One number or two, as in torchvision. TorchScript knows the annotation only by this very name.
if TYPE_CHECKING:
    _T = TypeVar("_T")
    BroadcastingList2: TypeAlias = _T | list[_T] | tuple[_T, _T]
else:
    from torch.jit.annotations import BroadcastingList2

pair = torch.nn.modules.utils._pair


def concatenate_boxes(boxes: list[Tensor]) -> tuple[Tensor, Tensor]:
    """From each image's [R, 4] boxes to all [K, 4] and their [K] images."""
    indices = [
        torch.full([rows.size(0)], image, dtype=torch.int32, device=rows.device) for image, rows in enumerate(boxes)
    ]
    return torch.cat(boxes), torch.cat(indices)


def split_boxes(boxes: Tensor | list[Tensor], columns: int = 4) -> tuple[Tensor, Tensor]:
    """From either of torchvision's forms to [K, columns] boxes and their [K] images."""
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
        return ", ".join(
            f"{name}={value}" for name, value in vars(self).items() if name[0] != "_" and name != "training"
        )


class FirstMap(nn.Module):
    """Gives a `MapPooler` the call of a head's pooler. It pools from the first feature map."""

    def __init__(self, pooler: MapPooler) -> None:
        super().__init__()
        self.pooler = pooler
        self.scales, self.levels = [pooler.spatial_scale], (0,)  # as in PyramidRoIAlign

    def forward(self, features: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        pooled: Tensor = self.pooler(features[0], torch.cat([image_index.float()[:, None], boxes], dim=1))
        return pooled
