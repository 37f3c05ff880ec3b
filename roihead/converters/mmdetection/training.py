"""Reads MMDetection's samplers and losses.

The argument `train` is the section `train_cfg`, as `Settings.warn_only_section` returns it. An unsupported key there
cannot change a detection, so it is not refused. Training warns of the key instead.
"""

from typing import NamedTuple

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
_MIN_BALANCED_L1_PARAMETER = 0.01  # the loss divides by alpha, beta and gamma, so none of them may be near 0


class ClassifierSpec(NamedTuple):
    """A classifier, and how many of the logits in MMDetection's box head stand for the background."""

    classifier: Classifier
    num_background_logits: int  # 1 for a softmax, 0 for a sigmoid, and 2 for Seesaw's "object" and "no object"


def read_rpn_sampler(train: Settings) -> Sampler:
    defaults = Sampler(256, positive_fraction=0.5, foreground_iou=0.7, background_iou=0.3, keep_best=True)
    return _read_sampler(train["rpn"], defaults, is_rpn=True)


def read_head_sampler(train: Settings) -> Sampler:
    """Reads the sampler of the first box stage."""
    return _read_sampler(train.sections("rcnn")[0], Sampler(), is_rpn=False)


def _read_sampler(stage: Settings, defaults: Sampler, is_rpn: bool) -> Sampler:
    """Returns the sampler for the sections `assigner` and `sampler` of a stage. `defaults` fills absent keys."""
    stage.require_defaults(pos_weight=-1, allowed_border=-1)
    stage.skip("debug", "mask_size")

    assigner = stage["assigner"]
    read_type(assigner, ["MaxIoUAssigner"], "MaxIoUAssigner")
    foreground_iou = assigner.get_float("pos_iou_thr", defaults.matcher.foreground_iou)
    default_background_iou = min(defaults.matcher.background_iou, foreground_iou)
    background_iou = assigner.get_float("neg_iou_thr", default_background_iou, maximum=foreground_iou)
    keep_best = assigner.get_bool("match_low_quality", defaults.matcher.keep_best)
    if is_rpn:
        if keep_best:  # our RPN makes an object's best anchor foreground however low its IoU is
            assigner.require_default("min_pos_iou", 0)
    else:
        _warn_of_low_quality_matches(assigner, foreground_iou)
    assigner.skip("min_pos_iou", "gpu_assign_thr", "iou_calculator")
    assigner.require_defaults(ignore_iof_thr=-1, gt_max_assign_all=True)

    sampler = stage["sampler"]
    sampler.require_defaults(neg_pos_ub=-1, add_gt_as_proposals=not is_rpn)
    sampler.skip("type")
    num_samples = sampler.get_int("num", defaults.samples_per_image)
    positive_fraction = sampler.get_float("pos_fraction", defaults.positive_fraction, maximum=1)
    sampler_arguments = (num_samples, positive_fraction, foreground_iou, background_iou, keep_best)

    # Libra R-CNN's CombinedSampler holds a sampler for positives and one for negatives. The latter decides our type.
    negatives = sampler["neg_sampler"] if sampler["type"].peek() == "CombinedSampler" else sampler
    sampler_type = read_type(negatives, _RPN_SAMPLERS if is_rpn else _HEAD_SAMPLERS, "RandomSampler")
    if sampler_type == "IoUBalancedNegSampler":
        negatives.require_defaults(floor_thr=-1, floor_fraction=0)
        return IoUBalancedSampler(*sampler_arguments, bins=negatives.get_int("num_bins", 3))
    if sampler_type == "OHEMSampler":
        return OHEMSampler(*sampler_arguments)
    return Sampler(*sampler_arguments)


def _warn_of_low_quality_matches(assigner: Settings, foreground_iou: float) -> None:
    """Lists `min_pos_iou` in the training warning if it gives MMDetection's head more positives than ours has.

    With `match_low_quality`, MMDetection makes an object's best proposal foreground if its IoU reaches `min_pos_iou`,
    and adds the objects' own boxes afterwards. Our head adds those boxes first, so an object's best match is always its
    own box. The two heads agree unless `min_pos_iou` is below the foreground IoU.
    """
    if not assigner.is_present or not assigner.get_bool("match_low_quality", default=True):
        return
    if assigner.get_float("min_pos_iou", default=0) < foreground_iou:
        assigner.reject("min_pos_iou", "roihead's head makes no proposal below pos_iou_thr foreground")


def read_stage_iou(train: Settings, stage_index: int) -> float:
    """Returns a box stage's foreground IoU.

    A later stage of a cascade trains on the first stage's samples, so training warns if that stage has a different
    sampler, or ignores a range of IoU.
    """
    stages = train.sections("rcnn")
    # A single section serves every stage.
    stage = stages[min(stage_index, len(stages) - 1)]
    # The default is Cascade R-CNN's 0.5, 0.6 and 0.7.
    iou = stage.get_float("assigner.pos_iou_thr", 0.5 + 0.1 * stage_index)
    if stage_index > 0 and len(stages) > 1:
        # The result is not needed. Reading the sampler checks its keys.
        _read_sampler(stage, Sampler(foreground_iou=iou, background_iou=iou), is_rpn=False)
        stage.warn_in_training("sampler", supported_value=stages[0]["sampler"].peek())
        stage.warn_in_training("assigner.neg_iou_thr", supported_value=iou)
    return iou


def read_loss_weight(loss: Settings) -> float:
    """Returns a loss's weight, and finishes the loss's section, so call this after reading its other keys.

    Training warns of each key of the section that is still unread.
    """
    loss = loss.warn_only_section()
    weight = loss.get_float("loss_weight", 1)
    loss.require_default("reduction", "mean")
    loss.skip("type", "use_mask", "num_classes")
    loss.check_all_read()
    loss.skip("")
    return weight


def read_mask_loss_weight(loss: Settings) -> float:
    loss.warn_in_training("type", supported_value="CrossEntropyLoss")
    return read_loss_weight(loss)


def set_loss_weight(head: HeadSpec, name: str, stage_index: int, weight: float) -> None:
    """Stores the weight of a stage's loss in `head.loss_weights`.

    MMDetection also multiplies all losses of a stage by the stage's weight. Each later stage is a `CascadeStage`, which
    applies its stage weight itself. The first stage has no such setting, so its stage weight is multiplied in here.
    """
    if stage_index == 0:
        weight *= head.stages[0].loss_weight
    head.loss_weights[stage_loss_name(name, stage_index)] = weight


def read_classifier(loss: Settings, num_classes: int) -> ClassifierSpec:
    """Returns the classifier of the section `loss_cls`, and how many logits the background has.

    An unknown loss is refused, since it may turn logits into scores in its own way.
    """
    loss_type = read_type(loss, CLASSIFIER_LOSSES, "CrossEntropyLoss")
    if loss_type == "SeesawLoss":
        loss.skip("return_dict")
        loss.warn_in_training("eps", supported_value=0.01)
        loss.require_default("use_sigmoid", False)
        seesaw = SeesawClassifier(num_classes + 1, loss.get_float("p", 0.8), loss.get_float("q", 2))
        return ClassifierSpec(seesaw, num_background_logits=2)
    if loss_type == "CrossEntropyCustomLoss" and loss.get_bool("use_sigmoid", False):
        return ClassifierSpec(SigmoidClassifier(), num_background_logits=0)

    # With CrossEntropyLoss, `use_sigmoid` only changes training: MMDetection still predicts by a softmax.
    loss.warn_in_training("use_sigmoid", supported_value=False)
    class_weights = None
    if "class_weight" in loss:
        ones = [1] * (num_classes + 1)
        class_weights = loss.warn_only_section().get_floats("class_weight", ones, length=len(ones), minimum=0)
    return ClassifierSpec(Classifier(class_weights), num_background_logits=1)


def read_regression_loss(head: Settings, beta_if_absent: float, is_rotated: bool = False) -> tuple[nn.Module, float]:
    """Returns the `loss_bbox` of an RPN or a box head, and the weight of that loss.

    Args:
        beta_if_absent: the beta of the smooth L1 loss that this kind of head has if its config has no `loss_bbox`.
        is_rotated: whether the boxes are rotated, for which roihead has no IoU losses.
    """
    section = head.warn_only_section("loss_bbox")
    loss_types = ["L1Loss", "SmoothL1Loss", "BalancedL1Loss"]
    if not is_rotated:
        loss_types += _IOU_LOSSES
    loss_type = read_type(section, loss_types, "SmoothL1Loss")
    compares_decoded_boxes = loss_type in _IOU_LOSSES  # our other losses compare deltas
    head.warn_in_training("reg_decoded_bbox", supported_value=compares_decoded_boxes)

    loss: nn.Module
    if loss_type in _IOU_LOSSES:
        if loss_type == "IoULoss":
            # Our loss is 1 - IoU, which is MMDetection's mode "linear". Its older flag `linear` overrides `mode`.
            mode = section.get("mode", "log")
            if section.get("linear", False):
                mode = "linear"
            if mode != "linear":
                section.warn_in_training("type")
        section.skip("eps")
        loss = IoULoss(_IOU_LOSSES[loss_type])
    elif loss_type == "BalancedL1Loss":
        alpha = section.get_float("alpha", 0.5, minimum=_MIN_BALANCED_L1_PARAMETER)
        gamma = section.get_float("gamma", 1.5, minimum=_MIN_BALANCED_L1_PARAMETER)
        loss = BalancedL1Loss(alpha, gamma, section.get_float("beta", 1, minimum=_MIN_BALANCED_L1_PARAMETER))
    elif loss_type == "L1Loss":
        loss = SmoothL1Loss(beta=0)  # with a beta of 0, this is the plain L1 loss
    else:
        default_beta = 1 if section.is_present else beta_if_absent  # 1 is the default of SmoothL1Loss itself
        loss = SmoothL1Loss(section.get_float("beta", default_beta))
    return loss, read_loss_weight(section)
