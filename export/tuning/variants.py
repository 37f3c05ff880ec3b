"""The cheaper forms of a detector that tuning chooses among."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from roihead.detector import Detector, RegionProposals
from roihead.head import RoIHead
from roihead.ops import PyramidRoIAlign

from .low_rank import Layer


class Change(NamedTuple):
    """One way to do less. `edit` changes a copy of the untuned model in place."""

    text: str
    edit: Callable[[Detector], None]


def make_variant(model: Detector, changes: Iterable[Change]) -> Detector:
    """Returns a changed copy, which shares the model's tensors, its backbone and its RPN's layers."""
    shared = [*model.parameters(), *model.buffers(), model.backbone, getattr(model.rpn, "head", None)]
    variant = copy.deepcopy(model, {id(item): item for item in shared})
    for change in changes:
        change.edit(variant)
    return variant


def judged_parts(head: RoIHead, iou_types: Collection[str]) -> dict[str, list[nn.Module]]:
    """Returns the modules of the box head, the mask head and the keypoint head, each with its pooler's.

    It leaves out all that an output without an AP depends on, other than through its boxes.
    """
    roots = {
        "bbox": [head.box_roi_pool, head.box_head, *(stage.box_head for stage in head.cascade)],
        "segm": [head.mask_roi_pool, head.mask_head, *(stage.mask_layers for stage in head.cascade)],
        "keypoints": [head.keypoint_roi_pool, head.keypoint_head],
    }
    modules = {
        iou_type: [module for root in parts if root is not None for module in root.modules()]
        for iou_type, parts in roots.items()
    }
    taken = {module for iou_type in roots if iou_type not in iou_types for module in modules[iou_type]}
    taken.update(head.branches.modules())
    parts = {}
    for iou_type in iou_types:  # a module that two parts share belongs to the first
        parts[iou_type] = [module for module in dict.fromkeys(modules[iou_type]) if module not in taken]
        taken.update(parts[iou_type])
    return parts


def fewer_proposals(model: Detector, count: int) -> Change:
    def edit(variant: Detector) -> None:
        variant.rpn.max_proposals = variant.rpn.max_proposals[0], count

    return Change(f"{count:,} proposals in place of {model.rpn.max_proposals[1]:,}", edit)


class RpnLevel(NamedTuple):
    map_index: int  # among the backbone's maps
    anchors: int  # for each cell


def rpn_levels(model: Detector, features: list[Tensor]) -> list[RpnLevel]:
    """Returns the levels that the RPN reads. The list is empty unless it can do without some of them."""
    rpn = model.rpn
    if type(rpn) is not RegionProposals:
        return []
    indices = rpn.levels or list(range(len(features)))
    maps = [features[index] for index in indices]
    if len(maps) < 2:
        return []
    objectness, _ = rpn.head(maps)
    try:
        without_first, _ = rpn.head(maps[1:])
        torch.testing.assert_close(list(without_first), list(objectness[1:]))
    except (AssertionError, IndexError, RuntimeError, ValueError):  # its levels have layers of their own, or mix
        return []
    return [RpnLevel(index, logits.size(1)) for index, logits in zip(indices, objectness, strict=True)]


def smallest_anchor(model: Detector, levels: list[RpnLevel], skipped: int) -> float:
    """Returns the side of the smallest anchor that remains without the RPN's first levels."""
    anchors = torch.tensor(model.rpn.cell_anchors).view(-1, 4)[sum(level.anchors for level in levels[:skipped]) :]
    return math.sqrt((anchors[:, 2:] - anchors[:, :2]).prod(1).min())


def fewer_rpn_levels(levels: list[RpnLevel], skipped: int) -> Change:
    def edit(variant: Detector) -> None:
        rpn = variant.rpn
        rpn.levels = [level.map_index for level in levels[skipped:]]
        rpn.strides = rpn.strides[skipped:]
        rpn.cell_anchors = rpn.cell_anchors[4 * sum(level.anchors for level in levels[:skipped]) :]

    return Change(f"the RPN skips {_finest(skipped)} of {len(levels)}", edit)


def fewer_pooled_levels(model: Detector, poolers: Collection[PyramidRoIAlign], skipped: int) -> Change:
    """Makes these poolers take the boxes of their first levels from the next one."""
    names = [name for name, module in model.named_modules() if module in poolers]

    def edit(variant: Detector) -> None:
        for name in names:
            pooler: Any = variant.get_submodule(name)
            pooler.levels = pooler.levels[skipped:]
            pooler.scales = pooler.scales[skipped:]
            pooler.level_areas = pooler.level_areas[skipped:]

    return Change(f"RoIAlign skips {_finest(skipped)}", edit)


def thinner_layers(model: Detector, part: str, factorised: Mapping[Layer, nn.Sequential]) -> Change:
    """Replaces each of these layers by its two factors, under every name that it has."""
    modules: Any = model.named_modules(remove_duplicate=False)
    replacements = {name: factorised[module] for name, module in modules if module in factorised}

    def edit(variant: Detector) -> None:
        for name, factors in replacements.items():
            parent, _, child = name.rpartition(".")
            setattr(variant.get_submodule(parent), child, factors)

    ranks = sorted({len(factors.get_parameter("0.weight")) for factors in factorised.values()})
    words = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]} to {ranks[-1]}"
    return Change(f"the {part} at {words}", edit)


def _finest(count: int) -> str:
    return "the finest level" if count == 1 else f"the {count} finest levels"
