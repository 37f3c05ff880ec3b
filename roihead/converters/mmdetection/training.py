"""The samplers and losses of a config. `stage` is a section of `train_cfg`, in which nothing is refused."""

from typing import Any

from torch import nn

from ...head import IoUBalancedSampler, IoULoss, OHEMSampler, Sampler, SmoothL1Loss
from ...head.losses.regression import BalancedL1Loss
from ..settings import Settings
from .layers import type_of

_OVERLAPS = {"IoULoss": "iou", "GIoULoss": "giou", "DIoULoss": "diou", "CIoULoss": "ciou"}


def sampler(stage: Settings, default: Sampler, is_rpn: bool = False) -> Sampler:
    assigner, own = stage["assigner"], stage["sampler"]
    type_of(assigner, ["MaxIoUAssigner"], "MaxIoUAssigner")
    foreground = assigner.real("pos_iou_thr", default.foreground_iou)
    keep_best = assigner.flag("match_low_quality", default.keep_best)
    if keep_best and is_rpn:  # in the head an object's best box is its own
        assigner.only("min_pos_iou", 0)
    assigner.skip("min_pos_iou")
    assigner.usual(ignore_iof_thr=-1, gt_max_assign_all=True)
    own.usual(neg_pos_ub=-1, add_gt_as_proposals=not is_rpn)
    stage.usual(pos_weight=-1, allowed_border=-1)
    stage.skip("debug", "mask_size", "assigner.gpu_assign_thr", "assigner.iou_calculator")
    kinds: dict[str, type[Sampler]] = {
        "RandomSampler": Sampler,
        "IoUBalancedNegSampler": IoUBalancedSampler,
        "OHEMSampler": OHEMSampler,
    }
    kind: Any = own["neg_sampler"] if own["type"].peek() == "CombinedSampler" else own
    own.skip("type")
    name = (
        type_of(kind, ["RRandomSampler", *list(kinds)[: 2 if is_rpn else 3]], "RandomSampler") if kind.is_given else ""
    )
    options: dict[str, Any] = {}
    if name == "IoUBalancedNegSampler":
        kind.usual(floor_thr=-1, floor_fraction=0)
        options = {"bins": kind.whole("num_bins", 3)}
    return kinds.get(name, Sampler)(
        own.whole("num", default.samples_per_image),
        own.real("pos_fraction", default.positive_fraction, most=1),
        foreground,
        assigner.real("neg_iou_thr", min(default.background_iou, foreground), most=foreground),
        keep_best,
        **options,
    )


def stage_overlap(train: Settings, index: int) -> float:
    """A later stage of a cascade trains on the first's samples."""
    stages = train.sections("rcnn")
    stage, default = stages[min(index, len(stages) - 1)], 0.5 + 0.1 * index
    iou = stage.real("assigner.pos_iou_thr", default)
    if index and len(stages) > 1:
        sampler(stage, Sampler(foreground_iou=iou, background_iou=iou))
        stage.not_followed("sampler", usual=stages[0]["sampler"].peek())
        stage.not_followed("assigner.neg_iou_thr", usual=iou)
    return iou


def weight_of(loss: Settings) -> float:
    """And notes what is left unread of it as not followed."""
    weight = loss.real("loss_weight", 1)
    loss.only("reduction", "mean")
    loss.skip("type", "use_mask", "num_classes")
    loss.check_all_read()
    loss.skip("")
    return weight


def regression_loss(head: Settings, default_beta: float, oriented: bool = False) -> tuple[nn.Module, float]:
    """And its weight."""
    loss = head.of_training("loss_bbox")
    kind = type_of(loss, ["L1Loss", "SmoothL1Loss", "BalancedL1Loss", *([] if oriented else _OVERLAPS)], "SmoothL1Loss")
    head.not_followed("reg_decoded_bbox", usual=kind in _OVERLAPS)
    made: nn.Module
    if kind in _OVERLAPS:
        if kind == "IoULoss" and loss.raw("mode", "linear" if loss.raw("linear", False) else "log") != "linear":
            loss.not_followed("type")
        loss.skip("eps")
        made = IoULoss(_OVERLAPS[kind])
    elif kind == "BalancedL1Loss":
        made = BalancedL1Loss(loss.real("alpha", 0.5, 0.01), loss.real("gamma", 1.5, 0.01), loss.real("beta", 1, 0.01))
    else:
        made = SmoothL1Loss(0 if kind == "L1Loss" else loss.real("beta", 1 if loss.is_given else default_beta))
    return made, weight_of(loss)
