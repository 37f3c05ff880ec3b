"""Builds the model that a run starts from."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple
from urllib.error import URLError

import torch
from torch import nn

from ..converters import convert
from ..detector import Detector
from ..models.adapting import adapt_to_dataset, anchor_sides
from ..models.kept_weights import KeptNames, follow_classes, follow_keypoints
from ..models.sources import ModelSource, model_source
from ..models.sources.base import RANDOM_WEIGHTS
from ..models.sources.config import CheckpointSource
from ..models.sources.timm import TimmSource
from ..models.spec import ModelSpec
from .planning import describe_inputs, describe_outputs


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
        weights: a file, `RANDOM_WEIGHTS`, or None. With None, a torchvision or timm name gets its published weights.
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
    spec = _with_branches_of(model, spec, source.name)
    kept = []
    loads_a_head = isinstance(source, CheckpointSource) or (weights and not isinstance(source, TimmSource))
    if earlier or loads_a_head:
        kept.append(follow_classes(model.roi_heads, built.class_names, spec.class_names))
        if spec.keypoints:
            kept.append(follow_keypoints(model.roi_heads, built.keypoint_names, keypoint_names, spec.keypoints))
    model = adapt_to_dataset(model, spec).train()
    if began_as_name:
        model.to(memory_format=torch.channels_last)
        if weights or earlier:  # a batch is too small to learn new statistics from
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


def _with_branches_of(model: Detector, spec: ModelSpec, name: str) -> ModelSpec:
    """Turns off the spec's masks or keypoints if the model has no such branch.

    Raises if the model has a part that the data set's annotations cannot train.
    """
    if model.rpn.takes_proposals:
        raise ValueError(f"{name} has no RPN, and the labels hold no proposals. Choose another --model")
    outputs = model.roi_heads.output_names
    is_labelled = {"masks": spec.masks, "keypoints": spec.keypoints > 0}
    for branch in ("keypoints", "masks"):
        if branch in outputs and spec.oriented:
            raise ValueError(f"{name} finds {branch}, which an oriented model cannot. Choose another --model")
        if branch in outputs and not is_labelled[branch]:
            raise ValueError(f"{name} trains on {branch}, but the labels have none. Choose another --model")
    has_keypoint_head = model.roi_heads.keypoint_head is not None
    return dataclasses.replace(spec, masks="masks" in outputs, keypoints=spec.keypoints if has_keypoint_head else 0)


def _freeze_batch_norm_statistics(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()


def describe_model(model: Detector, spec: ModelSpec, kept: Sequence[KeptNames]) -> list[str]:
    """Returns the lines that tell the user which model is trained, with its sizes and limits."""
    lines = [f"Model: {spec.source}, for {describe_outputs(spec)}"]
    lines += [f"  {names}" for names in kept]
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
