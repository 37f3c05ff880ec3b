"""From an RPN's maps to proposals.

Kernels: csrc/kernels/proposals/.
Reference implementation: reference/proposals.py.
"""

import torch
from torch import Tensor

from . import _library  # noqa: F401
from .presets import TORCHVISION

MAX_CELL_ANCHORS = 120  # the kernels' limit on the anchors per cell, summed over all levels


def select_proposals(
    images: Tensor,
    image_sizes: Tensor,
    objectness: list[Tensor],
    deltas: list[Tensor],
    cell_anchors: list[float],
    strides: list[int] | None = None,
    top_per_level: int = 1000,
    max_proposals: int = 1000,
    score_threshold: float = 0.0,
    iou_threshold: float = 0.7,
    coder_weights: tuple[float, float, float, float] = (1.0, 1.0, 1.0, 1.0),
    coder_means: tuple[float, float, float, float] = TORCHVISION.coder_means,
    max_log_scale: float = TORCHVISION.max_log_scale,
    clamp_both_signs: bool = TORCHVISION.clamp_both_signs,
    min_size: float = 0.001,
) -> tuple[Tensor, Tensor, Tensor]:
    """Does anchors, top-k, decoding and NMS on each level, in one op. Computed in csrc/kernels/proposals/.

    A cell is one pixel of a level's map, and has A anchors. Anchors rank by logit. At equal logits they rank by level,
    row, column and position within the cell.

    `Preset` documents `coder_weights`, `coder_means`, `max_log_scale`, `clamp_both_signs` and `min_size`.

    Args:
        images: [B, _, H, W], padded. Only its shape is used.
        image_sizes: [B, 2] integers: the height and width to clip to.
        objectness: [B, A, H, W] logits for each level.
        deltas: [B, 4 * A, H, W] for each level.
        cell_anchors: the corners of the A anchors of the top left cell, for each level in turn, as one flat list.
        strides: for each level, the image pixels between neighbouring cells. By default a stride is the size of
            `images` divided by the size of the level's map, rounded down, as in torchvision.
        top_per_level: how many of a level's anchors go into NMS.
        max_proposals: R, the number of rows that the result has for each image.
        score_threshold: a proposal's probability is at least this.
        iou_threshold: a box is suppressed if its IoU with a better proposal of the same level is greater than this.

    Returns:
        float32 boxes [B, R, 4] and probabilities [B, R], best first and zero past the count, and the int32 count [B].
    """
    boxes, scores, count = torch.ops.roihead.proposals(
        images,
        image_sizes,
        objectness + deltas,
        cell_anchors,
        strides_attribute(strides, len(objectness)),
        top_per_level,
        max_proposals,
        score_threshold,
        iou_threshold,
        list(coder_weights),
        list(coder_means),
        max_log_scale,
        clamp_both_signs,
        min_size,
    )
    return boxes, scores, count


def strides_attribute(strides: list[int] | None, levels: int) -> list[int]:
    """Returns `strides` as the op takes them, for a pyramid with this many `levels`.

    The op infers the strides if it gets either an empty list or zeros. AOTInductor cannot pass an empty list, so it
    gets zeros. An ONNX file gets the empty list, which every release of roihead reads.
    """
    if strides is None:
        strides = torch.jit.annotate(list[int], [])
    if not torch.jit.is_scripting():  # noqa: SIM102, since TorchScript must skip the whole block
        if not strides and torch.compiler.is_compiling() and not torch.onnx.is_in_onnx_export():
            return [0] * levels
    return strides
