"""Describes the R-CNN of a whole config."""

from collections.abc import Mapping
from typing import Any

from ..description import (
    BackboneSpec,
    CheckpointKeys,
    Description,
    HeadSpec,
    MaskChainSpec,
    PrecomputedProposals,
    RpnSpec,
)
from ..settings import Settings
from . import keys
from .backbones import Body, read_backbone
from .head import read_head
from .layers import read_type
from .necks import read_neck
from .pipeline import find_test_dataset, is_version_2, read_transform
from .rpn import PRECOMPUTED_PROPOSALS, read_rpn

_DETECTOR_TYPES = (
    "FasterRCNN",
    "MaskRCNN",
    "CascadeRCNN",
    "FastRCNN",
    "TwoStageDetector",
    "HybridTaskCascade",
    "SCNet",
    "MaskScoringRCNN",
    "PointRend",
    "TridentFasterRCNN",
    "OrientedRCNN",
)
_TRAINING_RECIPE_KEYS = ("train_dataloader", "data.train", "optim_wrapper", "optimizer", "param_scheduler", "lr_config")


def describe(values: Mapping[str, Any]) -> Description:
    """Returns the description of the config's model, or raises `UnsupportedSetting` with every refused key."""
    config = Settings(values, collect_errors=True)
    model, key_prefix = _find_detector(config["model"])
    train = _within_or_beside(model, config, "train_cfg").warn_only_section()
    test = _within_or_beside(model, config, "test_cfg")
    preprocessor = _within_or_beside(model, config, "data_preprocessor")
    config.warn_in_training(*_TRAINING_RECIPE_KEYS)
    for hook in config.sections("custom_hooks"):
        if str(hook["type"].peek()).endswith("RFSearchHook"):
            hook.try_read(_refuse_search_hook)

    transform = preprocessor.try_read(read_transform, config)
    body = model["backbone"].try_read(read_backbone)
    necks = [neck.try_read(read_neck) for neck in model.sections("neck") if neck.is_present]
    rpn: RpnSpec | PrecomputedProposals | None = PRECOMPUTED_PROPOSALS
    if "rpn_head" in model:
        rpn = model["rpn_head"].try_read(read_rpn, train, test["rpn"])
    if not isinstance(rpn, RpnSpec):
        test.skip("rpn")
    head_and_necks = model["roi_head"].try_read(read_head, train, test["rcnn"], is_version_2(config))
    if head_and_necks is None:
        test.skip("rcnn")

    for section in (train, preprocessor, test, config["model"]):
        section.check_all_read()
    unsupported_training_keys = config.finish()
    assert transform is not None  # otherwise `finish` would have raised
    assert body is not None
    assert rpn is not None
    assert head_and_necks is not None

    head, context_necks = head_and_necks
    model_necks = [neck for neck in necks if neck is not None]
    backbone = BackboneSpec(body.make, [*model_necks, *context_necks])
    checkpoint_keys = _checkpoint_keys(model, key_prefix, body, len(necks), rpn, head)
    return Description(transform, backbone, rpn, head, unsupported_training_keys, checkpoint_keys)


def _find_detector(model: Settings) -> tuple[Settings, str]:
    """Returns the detector's section, and the prefix of its checkpoint keys.

    SoftTeacher holds two copies of the detector, under "teacher." and "student.". Any other model has no prefix.
    """
    if read_type(model, [*_DETECTOR_TYPES, "SoftTeacher"]) != "SoftTeacher":
        return model, ""
    copy_name = model.get_choice("semi_test_cfg.predict_on", "teacher", ["teacher", "student"])
    model.warn_in_training("semi_train_cfg")
    model.skip("data_preprocessor")  # this preprocessor only hands images to the detector's preprocessor
    read_type(model["detector"], _DETECTOR_TYPES)
    return model["detector"], f"{copy_name}."


def _within_or_beside(model: Settings, config: Settings, key: str) -> Settings:
    """Returns a section of the model that some releases allow at the top of the config instead."""
    if key not in model and key in config:
        return config[key]
    return model[key]


def _refuse_search_hook(hook: Settings) -> None:
    hook.refuse("type", "that hook changes the convolutions, which roihead does not support")


def _checkpoint_keys(
    model: Settings, prefix: str, body: Body, num_necks: int, rpn: RpnSpec | PrecomputedProposals, head: HeadSpec
) -> CheckpointKeys:
    """Returns how the model's checkpoints name their tensors, and which of those tensors roihead does not use."""
    unused = keys.UNUSED
    if prefix:  # SoftTeacher's other copy of the detector
        unused += rf"|^(?!{prefix})(teacher|student)\."
    masks = head.stages[0].masks
    if isinstance(masks, MaskChainSpec) and not masks.averages_stages:  # the predictors of all stages but the last
        unused += rf"|mask_head\.(?!{len(masks.stages) - 1}\.)\d+\.(upsample|conv_logits)"

    is_neck_list = "neck.0" in model
    neck_paths = [f"neck.{index}" if is_neck_list else "neck" for index in range(num_necks)]
    # The context heads of HTC and SCNet are necks in roihead, after the model's other necks.
    neck_paths += ["roi_head.semantic_head", "roi_head.glbctx_head"]
    is_cascade = "num_stages" in model["roi_head"]
    add_prefix = ("^", prefix)
    renames = [*body.renames, *keys.model_renames(neck_paths, rpn, head, is_cascade), add_prefix]
    return CheckpointKeys(renames, unused, keys.OLDER_RELEASE_RENAMES)


def find_class_names(values: Mapping[str, Any], meta: Any, num_classes: int) -> list[str] | None:
    """Returns the names by label, from a checkpoint's `meta` or else from the config, if either has the right number.

    Args:
        num_classes: with the background, which is the last.
    """
    stored = Settings(meta if isinstance(meta, Mapping) else None)
    dataset = find_test_dataset(Settings(values))
    candidates = [
        stored["dataset_meta.classes"],
        stored["dataset_meta.CLASSES"],
        stored["CLASSES"],
        dataset["metainfo.classes"],
        dataset["classes"],
    ]
    for candidate in candidates:
        names = candidate.peek()
        # Text is either the path of a file of names, or one name whose tuple lacks its comma, as in ("cat").
        if isinstance(names, str) and not names.endswith(".txt"):
            names = [names]
        if isinstance(names, list) and len(names) == num_classes - 1:
            return [*map(str, names), "background"]
    return None
