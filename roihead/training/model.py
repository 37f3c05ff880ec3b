"""Builds the model that a run starts from."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple
from urllib.error import URLError

import torch
from torch import nn

from ..converters import convert
from ..detector import Detector
from ..detector.designs import DESIGNS
from ..models.adapting import adapt_to_dataset, anchor_sides
from ..models.kept_weights import KeptNames, follow_classes, follow_keypoints
from ..models.sources import ModelSource, model_source
from ..models.sources.base import RANDOM_WEIGHTS
from ..models.sources.config import CheckpointSource
from ..models.sources.timm import TimmSource
from ..models.spec import ModelSpec
from ..structures.dataset import list_some
from .planning import describe_inputs, describe_outputs, detection_limit

_DEFAULT_DETECTIONS = 100  # the limit of every library. Another one was chosen by the model's author


class StartingModel(NamedTuple):
    model: Detector  # in training mode
    spec: ModelSpec  # as its checkpoints store it
    kept: list[KeptNames]  # which classes and keypoints have trained weights. It is empty if the whole head is new


def parent_spec(source: ModelSource, weights: str | None) -> ModelSpec | None:
    """Returns the spec of the earlier run that this one starts from, if any. `build_model` explains the arguments."""
    return source.earlier_spec(_weights_to_load(source, weights))


def build_model(
    source: ModelSource, weights: str | None, spec: ModelSpec, has_chosen_size: bool, keypoint_names: Sequence[str] = ()
) -> StartingModel:
    """Builds the model, and adapts it to the data.

    Args:
        source: where the model comes from.
        weights: a file, `RANDOM_WEIGHTS`, or None. With None, a name gets its published weights.
        spec: the classes, sizes and anchors that were planned from the data.
        has_chosen_size: whether the user gave the image size. Otherwise a config or a factory keeps its image size.
        keypoint_names: the data's, if it has them.
    """
    weights = _weights_to_load(source, weights)
    earlier = source.earlier_spec(weights)
    if earlier:
        spec = _continue_from(earlier, spec, weights or source.name)
    else:
        spec = dataclasses.replace(spec, config=source.config_json())
    began_as_name = model_source(spec.source).is_name
    if not began_as_name:  # the author of a config or a factory has chosen the anchors and the size
        earlier_size = earlier.size if earlier else None
        spec = dataclasses.replace(spec, anchor=None, size=spec.size if has_chosen_size else earlier_size)

    try:
        built = source.build_to_train(weights, spec)
    except URLError as error:
        raise OSError(f"cannot download the weights of {source.name}: {error.reason}. Give --weights FILE") from error
    if not hasattr(built.model, "backbone"):
        raise ValueError(f"{source.name} has no backbone, but training needs a whole detector")
    model = built.model if isinstance(built.model, Detector) else convert(built.model)
    loads_a_head = isinstance(source, CheckpointSource) or (weights and not isinstance(source, TimmSource))
    spec = _with_branches_of(model, spec, source.name, is_trained=bool(earlier or loads_a_head))
    frozen_branches = spec.frozen_branches or []
    if "keypoints" in frozen_branches:
        keypoint_names = built.keypoint_names or ()
        spec = dataclasses.replace(spec, skeleton=earlier.skeleton if earlier else None)
    spec = dataclasses.replace(spec, keypoint_names=list(keypoint_names) or None)
    if spec.keypoints:
        spec = _with_keypoint_limit(model, spec, earlier)
    kept = []
    if earlier or loads_a_head:
        classes = follow_classes(model.roi_heads, built.class_names, spec.class_names)
        spec = _without_trained_masks(spec, classes, earlier)
        kept.append(classes)
        if spec.keypoints and "keypoints" not in frozen_branches:
            kept.append(follow_keypoints(model.roi_heads, built.keypoint_names, keypoint_names, spec.keypoints))
    model = adapt_to_dataset(model, spec).train()
    for branch in frozen_branches:
        model.roi_heads.freeze_branch(branch)
    if began_as_name:
        model.to(memory_format=torch.channels_last)
        # A batch is too small to learn new statistics from. The designed models gain from them all the same.
        if (weights or earlier) and spec.source not in DESIGNS:
            _freeze_batch_norm_statistics(model)
    return StartingModel(model, dataclasses.replace(spec, oriented=model.roi_heads.oriented), kept)


def _weights_to_load(source: ModelSource, weights: str | None) -> str | None:
    if weights == RANDOM_WEIGHTS:
        return None
    return "DEFAULT" if weights is None and source.is_name else weights


def _continue_from(earlier: ModelSpec, spec: ModelSpec, checkpoint: str) -> ModelSpec:
    """Returns `spec` with the fields of an earlier run's spec on which that run's weights depend."""
    if earlier.mean and not spec.mean:
        raise ValueError(f"{checkpoint} was trained on deep or multi-band images, and these are plain ones")
    return dataclasses.replace(
        spec,
        source=earlier.source,
        config=earlier.config,
        aspect_ratios=earlier.aspect_ratios,
        oriented=spec.oriented or earlier.oriented,
        anchor_elongations=earlier.anchor_elongations if earlier.oriented else spec.anchor_elongations,
        detections=max(spec.detections, earlier.detections),
        nms_across_classes=earlier.nms_across_classes if spec.nms_across_classes is None else spec.nms_across_classes,
    )


def _with_branches_of(model: Detector, spec: ModelSpec, name: str, is_trained: bool) -> ModelSpec:
    """Returns the spec with the model's branches. Those that the labels cannot train are listed as frozen.

    Raises for such a branch unless the model `is_trained`, since it would keep its random weights.
    """
    if model.rpn.takes_proposals:
        raise ValueError(f"{name} has no RPN, and the labels hold no proposals. Choose another --model")
    outputs = model.roi_heads.output_names
    is_labelled = {"masks": spec.masks, "keypoints": spec.keypoints > 0}
    frozen = list(spec.frozen_branches or ())  # a resumed run's spec has them already
    for branch in ("keypoints", "masks"):
        if branch in outputs and spec.oriented:
            raise ValueError(f"{name} finds {branch}, which an oriented model cannot. Choose another --model")
        if branch in outputs and not is_labelled[branch]:
            if not is_trained:
                raise ValueError(
                    f"{name} trains on {branch}, but the labels have none, so they would stay random. Choose another "
                    "--model, or give trained --weights"
                )
            frozen.append(branch)
    head = model.roi_heads
    has_keypoints = head.keypoint_head is not None
    return dataclasses.replace(
        spec,
        masks="masks" in outputs,
        keypoints=(spec.keypoints or head.num_keypoints) if has_keypoints else 0,
        keypoint_visibility=has_keypoints and (spec.keypoint_visibility or head.keypoint_visibility is not None),
        frozen_branches=frozen or None,
        classes_without_masks=spec.classes_without_masks if "masks" in outputs else None,
    )


def _with_keypoint_limit(model: Detector, spec: ModelSpec, earlier: ModelSpec | None) -> ModelSpec:
    """Returns the spec of a keypoint model with a limit on detections that just suits this data and any earlier."""
    if spec.max_objects is None:  # a run of an earlier release is resumed
        return spec
    detections = detection_limit(spec.max_objects, has_keypoints=True)
    if earlier:
        detections = max(detections, earlier.detections)
    was_lowered = earlier is not None and earlier.lowers_detections
    lowers = was_lowered or model.roi_heads.detections_per_img == _DEFAULT_DETECTIONS
    return dataclasses.replace(spec, detections=detections, lowers_detections=lowers)


def _without_trained_masks(spec: ModelSpec, classes: KeptNames, earlier: ModelSpec | None) -> ModelSpec:
    """Takes the classes whose masks the starting model has learned off the spec's `classes_without_masks`."""
    untrained = {*classes.new, *((earlier and earlier.classes_without_masks) or ())}
    names = [name for name in spec.classes_without_masks or () if name in untrained]
    return dataclasses.replace(spec, classes_without_masks=names or None)


def _freeze_batch_norm_statistics(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()


def describe_model(model: Detector, spec: ModelSpec, kept: Sequence[KeptNames]) -> list[str]:
    """Returns the lines that tell the user which model is trained, with its sizes and limits."""
    lines = [f"Model: {spec.source}, for {describe_outputs(spec)}"]
    lines += [f"  {names}" for names in kept]
    for branch in spec.frozen_branches or ():
        lines.append(
            f"  {branch}: the labels cannot train them, so their branch stays as it is. The features that it reads go "
            "on learning, unless you give --freeze backbone"
        )
    if spec.classes_without_masks:
        lines.append(f"  masks: borrowed from the trained classes for {list_some(spec.classes_without_masks)}")
    min_size = model.transform.min_size[-1]
    if min_size:
        lines.append(
            f"  image size: {min_size} on the shorter side, and at most {model.transform.max_size} on the longer"
        )
    else:
        lines.append("  image size: as it is")
    lines += describe_inputs(spec)
    anchors = anchor_sides(model)
    lines.append(f"  anchors: {anchors[0]:.0f} to {anchors[-1]:.0f} pixels")
    _, proposals = model.rpn.max_proposals
    lines.append(f"  limits: {proposals:,} proposals and {model.roi_heads.detections_per_img:,} detections per image")
    return lines
