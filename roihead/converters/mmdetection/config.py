"""Describes the R-CNN of a whole config."""

from collections.abc import Mapping
from typing import Any

from ..description import Description
from ..settings import Settings
from .backbones import read_backbone
from .head import read_head
from .keys import UNUSED, UPDATES, renames
from .layers import type_of
from .necks import read_neck
from .pipeline import evaluation_dataset, read_transform
from .rpn import read_rpn

_MODELS = ("FasterRCNN", "MaskRCNN", "CascadeRCNN", "FastRCNN", "TwoStageDetector", "HybridTaskCascade", "SCNet")
_MORE_MODELS = ("MaskScoringRCNN", "PointRend", "TridentFasterRCNN", "OrientedRCNN")
_RECIPE = ("train_dataloader", "data.train", "optim_wrapper", "optimizer", "param_scheduler", "lr_config")
_PROPOSALS = 2000  # precomputed ones, for which MMDetection has no limit


def describe(values: Mapping[str, Any]) -> Description:
    config = Settings(values, gathers=True)
    whole = model = config["model"]
    prefix, unused = "", UNUSED
    if type_of(model, [*_MODELS, *_MORE_MODELS, "SoftTeacher"]) == "SoftTeacher":
        prefix = whole.choice("semi_test_cfg.predict_on", "teacher", ["teacher", "student"]) + "."
        unused += rf"|^(?!{prefix})(teacher|student)\."
        whole.not_followed("semi_train_cfg")
        whole.skip("data_preprocessor")  # which only hands images to the detector's own
        type_of(model := whole["detector"], [*_MODELS, *_MORE_MODELS])
    # Early releases of version 2 have the first two beside the model, and version 3 may have the last there.
    train, test, preprocessor = (
        model[key] if key in model or key not in config else config[key]
        for key in ("train_cfg", "test_cfg", "data_preprocessor")
    )
    train = train.of_training()
    config.not_followed(*_RECIPE)
    for hook in config.sections("custom_hooks"):
        if str(hook["type"].peek()).endswith("RFSearchHook"):
            hook.part(Settings.refuse, "type", "that hook changes the convolutions, which roihead does not support")

    transform = preprocessor.part(lambda own: read_transform(config, own))
    backbone = model["backbone"].part(read_backbone)
    necks = [neck.part(read_neck) for neck in model.sections("neck") if neck.is_given]
    rpn = model["rpn_head"].part(read_rpn, train, test["rpn"]) if "rpn_head" in model else (_PROPOSALS, {})
    head = model["roi_head"].part(read_head, train, test["rcnn"], "data" in config and "test_dataloader" not in config)
    test.skip(*["rpn"] * (not rpn or "rpn_head" not in model), *["rcnn"] * (not head))
    for section in (train, preprocessor, test):
        section.check_all_read()
    whole.check_all_read()
    unfollowed = config.finish()

    names = [f"neck.{index}" if "neck.0" in model else "neck" for index in range(len(necks))]
    names += ["roi_head.semantic_head", "roi_head.glbctx_head"]
    if head[0].mask_chain and not head[0].chain_votes:
        unused += rf"|mask_head\.(?!{len(head[0].mask_chain) - 1}\.)\d+\.(upsample|conv_logits)"
    rules = [*backbone[1], *renames(names, rpn[0], head[0], "num_stages" in model["roi_head"]), ("^", prefix)]
    notes = rules, unused, unfollowed, UPDATES
    return Description(transform, backbone[0], [*necks, *head[1]], rpn[0], head[0], rpn[1], *notes)


def class_names(values: Mapping[str, Any], meta: Any, num_classes: int) -> list[str] | None:
    """By label, from a checkpoint's `meta` or else the config, if either has as many as the model."""
    stored, dataset = Settings(meta if isinstance(meta, Mapping) else None), evaluation_dataset(Settings(values))
    in_meta = (stored[key] for key in ("dataset_meta.classes", "dataset_meta.CLASSES", "CLASSES"))
    for place in (*in_meta, dataset["metainfo.classes"], dataset["classes"]):
        names = place.peek()
        names = [names] if isinstance(names, str) and not names.endswith(".txt") else names  # ("cat") lacks its comma
        if isinstance(names, list) and len(names) == num_classes - 1:
            return [*map(str, names), "background"]
    return None
