"""Reads samplers and losses. `train` is the section `train_cfg`, in which nothing is refused."""

from torch import nn

from ...head import (
    Classifier,
    IoUBalancedSampler,
    IoULoss,
    OHEMSampler,
    Sampler,
    SeesawClassifier,
    SigmoidClassifier,
    SmoothL1Loss,
)
from ...head.losses.regression import BalancedL1Loss
from ..common import stage_loss_name
from ..description import HeadSpec
from ..settings import Settings
from .layers import read_type

CLASSIFIER_LOSSES = ("CrossEntropyLoss", "CrossEntropyCustomLoss", "SeesawLoss")
_IOU_LOSSES = {"IoULoss": "iou", "GIoULoss": "giou", "DIoULoss": "diou", "CIoULoss": "ciou"}
_RPN_SAMPLERS = ("RRandomSampler", "RandomSampler", "IoUBalancedNegSampler")
_HEAD_SAMPLERS = (*_RPN_SAMPLERS, "OHEMSampler")


def read_rpn_sampler(train: Settings) -> Sampler:
    defaults = Sampler(256, positive_fraction=0.5, foreground_iou=0.7, background_iou=0.3, keep_best=True)
    return _read_sampler(train["rpn"], defaults, is_rpn=True)


def read_head_sampler(train: Settings) -> Sampler:
    """Reads the sampler of the first box stage."""
    return _read_sampler(train.sections("rcnn")[0], Sampler(), is_rpn=False)


def _read_sampler(stage: Settings, defaults: Sampler, is_rpn: bool) -> Sampler:
    stage.require_defaults(pos_weight=-1, allowed_border=-1)
    stage.skip("debug", "mask_size")

    assigner = stage["assigner"]
    read_type(assigner, ["MaxIoUAssigner"], "MaxIoUAssigner")
    foreground_iou = assigner.get_float("pos_iou_thr", defaults.matcher.foreground_iou)
    default_background_iou = min(defaults.matcher.background_iou, foreground_iou)
    background_iou = assigner.get_float("neg_iou_thr", default_background_iou, maximum=foreground_iou)
    keep_best = assigner.get_bool("match_low_quality", defaults.matcher.keep_best)
    if keep_best and is_rpn:  # in the head, an object's best proposal is its own box, which passes any threshold
        assigner.require_default("min_pos_iou", 0)
    assigner.skip("min_pos_iou", "gpu_assign_thr", "iou_calculator")
    assigner.require_defaults(ignore_iof_thr=-1, gt_max_assign_all=True)

    sampler = stage["sampler"]
    sampler.require_defaults(neg_pos_ub=-1, add_gt_as_proposals=not is_rpn)
    sampler.skip("type")
    num_samples = sampler.get_int("num", defaults.samples_per_image)
    positive_fraction = sampler.get_float("pos_fraction", defaults.positive_fraction, maximum=1)
    arguments = (num_samples, positive_fraction, foreground_iou, background_iou, keep_best)

    negatives = sampler["neg_sampler"] if sampler["type"].peek() == "CombinedSampler" else sampler
    sampler_type = read_type(negatives, _RPN_SAMPLERS if is_rpn else _HEAD_SAMPLERS, "RandomSampler")
    if sampler_type == "IoUBalancedNegSampler":
        negatives.require_defaults(floor_thr=-1, floor_fraction=0)
        return IoUBalancedSampler(*arguments, bins=negatives.get_int("num_bins", 3))
    if sampler_type == "OHEMSampler":
        return OHEMSampler(*arguments)
    return Sampler(*arguments)


def read_stage_iou(train: Settings, stage_index: int) -> float:
    """Returns a box stage's foreground IoU.

    A later stage of a cascade trains on the first stage's samples, so any sampler of its own is noted as unfollowed.
    """
    stages = train.sections("rcnn")
    stage = stages[min(stage_index, len(stages) - 1)]
    iou = stage.get_float("assigner.pos_iou_thr", 0.5 + 0.1 * stage_index)
    if stage_index > 0 and len(stages) > 1:
        _read_sampler(stage, Sampler(foreground_iou=iou, background_iou=iou), is_rpn=False)  # to check its keys
        stage.note_unfollowed("sampler", unless=stages[0]["sampler"].peek())
        stage.note_unfollowed("assigner.neg_iou_thr", unless=iou)
    return iou


def read_loss_weight(loss: Settings) -> float:
    """Returns a loss's weight, and notes any of its keys that are still unread as unfollowed."""
    loss = loss.training_section()
    weight = loss.get_float("loss_weight", 1)
    loss.require_default("reduction", "mean")
    loss.skip("type", "use_mask", "num_classes")
    loss.check_all_read()
    loss.skip("")
    return weight


def read_mask_loss_weight(loss: Settings) -> float:
    loss.note_unfollowed("type", unless="CrossEntropyLoss")
    return read_loss_weight(loss)


def set_loss_weight(head: HeadSpec, name: str, stage_index: int, weight: float) -> None:
    """Sets the weight of a stage's loss. That of the first stage also takes in the stage's own weight."""
    if stage_index == 0:
        weight *= head.stages[0].loss_weight
    head.loss_weights[stage_loss_name(name, stage_index)] = weight


def read_classifier(loss: Settings, num_classes: int) -> tuple[Classifier, int]:
    """Returns the classifier of the section `loss_cls`, and how many logits the background has.

    An unknown loss is refused, since it may turn logits into scores in its own way.
    """
    loss_type = read_type(loss, CLASSIFIER_LOSSES, "CrossEntropyLoss")
    if loss_type == "SeesawLoss":
        loss.skip("return_dict")
        loss.note_unfollowed("eps", unless=0.01)
        loss.require_default("use_sigmoid", False)
        return SeesawClassifier(num_classes + 1, loss.get_float("p", 0.8), loss.get_float("q", 2)), 2
    if loss_type == "CrossEntropyCustomLoss" and loss.get_bool("use_sigmoid", False):
        return SigmoidClassifier(), 0

    loss.note_unfollowed("use_sigmoid", unless=False)  # with it, MMDetection still predicts by a softmax
    class_weights = None
    if "class_weight" in loss:
        ones = [1] * (num_classes + 1)
        class_weights = loss.training_section().get_floats("class_weight", ones, length=len(ones), minimum=0)
    return Classifier(class_weights), 1


def read_regression_loss(head: Settings, beta_if_absent: float, is_rotated: bool = False) -> tuple[nn.Module, float]:
    """Returns the `loss_bbox` of an RPN or a box head, and its weight."""
    section = head.training_section("loss_bbox")
    loss_types = ["L1Loss", "SmoothL1Loss", "BalancedL1Loss"]
    if not is_rotated:
        loss_types += _IOU_LOSSES
    loss_type = read_type(section, loss_types, "SmoothL1Loss")
    head.note_unfollowed("reg_decoded_bbox", unless=loss_type in _IOU_LOSSES)

    loss: nn.Module
    if loss_type in _IOU_LOSSES:
        if loss_type == "IoULoss":  # ours is 1 - IoU, which is MMDetection's mode "linear"
            default_mode = "linear" if section.get("linear", False) else "log"
            if section.get("mode", default_mode) != "linear":
                section.note_unfollowed("type")
        section.skip("eps")
        loss = IoULoss(_IOU_LOSSES[loss_type])
    elif loss_type == "BalancedL1Loss":
        alpha = section.get_float("alpha", 0.5, minimum=0.01)
        gamma = section.get_float("gamma", 1.5, minimum=0.01)
        loss = BalancedL1Loss(alpha, gamma, section.get_float("beta", 1, minimum=0.01))
    elif loss_type == "L1Loss":
        loss = SmoothL1Loss(0)
    else:
        loss = SmoothL1Loss(section.get_float("beta", 1 if section.is_present else beta_if_absent))
    return loss, read_loss_weight(section)
