"""What the ops that pool from one map share: their arguments' forms, their gradients and their modules' base."""

from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from .._table import DOMAIN, op_table
from ._library import LIBRARY, is_channels_last

# One number or two, as in torchvision. TorchScript knows the annotation only by this very name.
if TYPE_CHECKING:
    _T = TypeVar("_T")
    BroadcastingList2: TypeAlias = _T | list[_T] | tuple[_T, _T]
else:
    from torch.jit.annotations import BroadcastingList2

pair = torch.nn.modules.utils._pair

# These are linear in the map. Any other op keeps its map for the backward pass, which is always right.
_LINEAR = ("ps_roi_align", "ps_roi_pool", "roi_align_rotated", "affine_crop")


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


def _register_gradients(name: str) -> None:
    attribute_names = [attribute.name for attribute in op_table()[name].attributes]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        regions, image_index, features, *ctx.attributes, _ = inputs
        takes_max = dict(zip(attribute_names, ctx.attributes, strict=True)).get("takes_max", name not in _LINEAR)
        ctx.moves = name == "affine_crop" and regions.requires_grad
        ctx.shape, ctx.channels_last = features.shape, is_channels_last(features)
        # A maximum is found again rather than stored. A mean needs only the shape, so the map need not stay alive.
        ctx.save_for_backward(regions, image_index, features if takes_max or ctx.moves else None)

    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        regions, image_index, features = ctx.saved_tensors
        features = grad.new_empty(()).expand(ctx.shape) if features is None else features
        arguments = regions, image_index, grad, features, *ctx.attributes
        regions_grad = torch.ops.roihead.affine_crop_theta_backward(*arguments).to(regions.dtype) if ctx.moves else None
        features_grad = None
        if ctx.needs_input_grad[2]:
            features_grad = getattr(torch.ops.roihead, f"{name}_backward")(*arguments, ctx.channels_last)
        return regions_grad, None, features_grad, *[None] * (len(ctx.attributes) + 1)

    def refuse(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError(f"{name} has no second derivative")

    torch.library.register_autograd(f"{DOMAIN}::{name}", backward, setup_context=save, lib=LIBRARY)
    for op in op_table().keys() & {f"{name}_backward", f"{name}_theta_backward"}:
        torch.library.register_autograd(f"{DOMAIN}::{op}", refuse, lib=LIBRARY)


for _op in op_table().values():
    if _op.deployable and _op.inputs[-1].name == "features" and not _op.inputs[-1].is_list:
        _register_gradients(_op.name)


class FirstMap(nn.Module):
    """Gives a `MapPooler` the call of a head's pooler. It pools from the first feature map."""

    def __init__(self, pooler: MapPooler) -> None:
        super().__init__()
        self.pooler = pooler

    def forward(self, features: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        pooled: Tensor = self.pooler(features[0], torch.cat([image_index.float()[:, None], boxes], dim=1))
        return pooled
