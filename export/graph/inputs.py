"""Prepares a detector or a bare head for export: a copy for inference, its metadata, and example inputs.

A bare head is a RoIHead with no backbone and no RPN. Its inputs are feature maps and proposals.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, cast

import torch
from torch import Tensor, nn

from roihead.converters import convert
from roihead.detector import Detector, head_of
from roihead.detector.backbones.convolutions import Standardised
from roihead.head import RoIHead
from roihead.head.branches.attributes import attributes_of
from roihead.head.copying import copy_module, fold_weight_hooks
from roihead.structures.detections import BUILTIN_KINDS
from roihead.structures.kinds import KINDS, Masks
from roihead.structures.label_names import background_label, fitting_names, names_by_label
from roihead.structures.limits import check_input_size
from roihead.structures.metadata import Metadata, Resize, Size
from roihead.upgrades import read_head_settings

from .fake_quantisers import freeze_fake_quantisers, refuse_quantised_layers
from .inference import Inference
from .lean_masks import use_lean_masks

_FIXED_PROPOSALS = 1000  # the proposals per image that a bare head takes, if it is exported at a fixed size
# The sizes that the example inputs have along dynamic axes. They are arbitrary, except that no size may be 1:
# torch.export would take an axis of size 1 for a constant.
_EXAMPLE_BATCH = 2
_EXAMPLE_PROPOSALS = 11
_EXAMPLE_PROPOSAL_COUNT = 6
_EXAMPLE_COARSEST_MAP = (4, 5)  # height and width
_MIN_EXAMPLE_SIDE = 256
_MAX_EXAMPLE_ASPECT_RATIO = 4

Input = tuple[Tensor, dict[int, str]]  # an example, and the names of its dynamic axes


@dataclass
class ExportInputs:
    """The module to export, and its inputs by name."""

    module: Inference
    inputs: dict[str, Input]


def plain_copy(model: nn.Module) -> Detector | RoIHead:
    """Returns a roihead model in eval mode, with the training aids that no exporter takes folded into its layers."""
    if isinstance(model, torch.jit.ScriptModule):
        return cast(RoIHead, copy_module(model).eval())
    model_copy = copy_module(model) if isinstance(model, Detector | RoIHead) else convert(model)
    model_copy.eval()
    fold_weight_hooks(model_copy)
    freeze_fake_quantisers(model_copy)
    model_copy.check_parts()
    return model_copy


def copy_for_inference(model: nn.Module) -> Detector | RoIHead:
    """Returns a copy in eval mode, on the CPU in fp32, with its layers rearranged for inference."""
    refuse_quantised_layers(model)
    model_copy = plain_copy(model).to("cpu", torch.float32)
    for layer in model_copy.modules():
        if isinstance(layer, Standardised):
            layer.fold()
    use_lean_masks(head_of(model_copy))
    return model_copy


def describe(model: Detector | RoIHead, class_names: Sequence[str] | None, digests: bool = True) -> Metadata:
    """Returns the metadata that an export of this model stores. `digests` is as in `export_onnx`."""
    head = head_of(model)
    settings = read_head_settings(head)
    if isinstance(model, Detector):
        metadata = _describe_detector(model, digests)
    else:
        metadata = Metadata("head", channels=head.in_channels, size_multiple=1, strides=list(head.strides))
    custom_kinds = {name: kind for name, kind in settings.output_kinds.items() if name not in BUILTIN_KINDS}
    background = background_label(head.num_classes, head.background_last)
    if class_names is None:
        names = fitting_names(model, head.num_classes)
    else:
        names = names_by_label(class_names, head.num_classes, background)
    metadata = dataclasses.replace(
        metadata,
        class_names=names,
        output_kinds=custom_kinds or None,
        attributes=attributes_of(head) or None,
        oriented=settings.oriented,
        num_classes=head.num_classes,
        background=background,
        score_threshold=head.score_thresh,
        iou_threshold=head.nms_thresh,
        nms_across_classes=bool(head.nms_across_classes),
        max_detections=head.detections_per_img,
    )
    # A model that has since been given other classes has no use for the thresholds of its run.
    if isinstance(model, Detector) and len(model.class_thresholds or ()) == head.num_classes:
        metadata = dataclasses.replace(metadata, class_thresholds=model.class_thresholds)
    if head.mask_head is not None or any(isinstance(KINDS.get(kind), Masks) for kind in settings.output_kinds.values()):
        paste: Literal["aligned", "torchvision"] = "aligned" if head.aligned_masks else "torchvision"
        metadata = dataclasses.replace(metadata, paste=paste, mask_threshold=settings.mask_threshold)
    # Reading the metadata back runs the reader's checks, so that no file is written that a reader would refuse.
    return Metadata.from_json(metadata.to_json(), source="this model")


def _describe_detector(detector: Detector, digests: bool) -> Metadata:
    trained_on = detector.trained_on
    if trained_on is not None and not digests:
        trained_on = trained_on.without_digests()
    transform = detector.transform
    resize = Resize(
        min_size=int(transform.min_size[-1]),
        max_size=int(transform.max_size),
        fixed_size=_as_list(transform.fixed_size),
        filter=transform.filter,  # type: ignore[arg-type]
        canvas=_as_list(transform.canvas),
        rounding=transform.rounding,  # type: ignore[arg-type]
    )
    return Metadata(
        "detector",
        len(transform.image_mean),
        transform.size_multiple,
        resize=resize,
        max_proposals=int(detector.rpn.max_proposals[1]),  # the pair is (in training, in inference)
        bands=transform.bands,
        value_range=transform.value_range,
        tile=transform.tile,
        trained_on=trained_on,
        skeleton=detector.skeleton,
    )


def _as_list(size: Size | None) -> list[int] | None:
    return None if size is None else [int(side) for side in size]


def make_export_inputs(
    model: Detector | RoIHead,
    metadata: Metadata,
    batch: int | None,
    size: Size | None,
    thresholds: bool,
    details: Sequence[str],
) -> ExportInputs:
    """Wraps the model for export, and makes its example inputs.

    Args:
        batch: the fixed batch size, or None for a dynamic batch.
        size: the fixed height and width of the padded images, or None for a dynamic size.
        thresholds: whether to add the inputs `score_threshold` and `iou_threshold`.
        details: the extra outputs to add, out of "class_scores" and "roi_features".
    """
    head = head_of(model)
    module = Inference(model, thresholds, details).eval()
    num_images = batch or _EXAMPLE_BATCH
    if isinstance(model, Detector):
        inputs = _detector_inputs(metadata, num_images, size, module.takes_proposals)
    else:
        inputs = _head_inputs(head, num_images, size)
    if batch is None:
        inputs = {name: (example, {0: "batch"} | axes) for name, (example, axes) in inputs.items()}
    if thresholds:
        inputs["score_threshold"] = (torch.tensor([head.score_thresh]), {})
        inputs["iou_threshold"] = (torch.tensor([head.nms_thresh]), {})
    return ExportInputs(module, inputs)


def _detector_inputs(
    metadata: Metadata, num_images: int, fixed_size: Size | None, takes_proposals: bool
) -> dict[str, Input]:
    size = fixed_size or _example_image_size(metadata)
    axes = {} if fixed_size else {2: "height", 3: "width"}
    inputs = {"images": (_zero_batch(num_images, metadata.channels, size), axes)}
    if takes_proposals:
        inputs["proposals"] = (torch.zeros(num_images, metadata.max_proposals or 1, 4), {})
        inputs["proposal_count"] = (torch.ones(num_images, dtype=torch.int32), {})
    inputs["image_sizes"] = (torch.tensor([size] * num_images, dtype=torch.int32), {})
    return inputs


def _example_image_size(metadata: Metadata) -> Size:
    resize = metadata.resize
    assert resize is not None  # a detector has one
    # Some models set a huge max_size to mean that there is no limit, and an example of that size would fill the memory.
    longer_side = min(resize.max_size, _MAX_EXAMPLE_ASPECT_RATIO * resize.min_size)
    default_size = (max(resize.min_size, _MIN_EXAMPLE_SIDE), max(longer_side, _MIN_EXAMPLE_SIDE))
    return metadata.padded(resize.fixed_size or default_size)


def _head_inputs(head: RoIHead, num_images: int, fixed_size: Size | None) -> dict[str, Input]:
    rows, columns = _EXAMPLE_COARSEST_MAP
    height, width = fixed_size or (int(max(head.strides) * rows), int(max(head.strides) * columns))
    inputs: dict[str, Input] = {}
    for level, stride in enumerate(head.strides):
        map_size = (math.ceil(height / stride), math.ceil(width / stride))
        axes = {} if fixed_size else {2: f"height_{level}", 3: f"width_{level}"}
        inputs[f"features_{level}"] = (_zero_batch(num_images, head.in_channels, map_size), axes)
    box_width = read_head_settings(head).box_width
    if fixed_size:
        inputs["proposals"] = (torch.zeros(num_images, _FIXED_PROPOSALS, box_width), {})
    else:
        inputs["proposals"] = (torch.zeros(num_images, _EXAMPLE_PROPOSALS, box_width), {1: "proposals"})
    inputs["proposal_count"] = (torch.full([num_images], _EXAMPLE_PROPOSAL_COUNT, dtype=torch.int32), {})
    inputs["image_sizes"] = (torch.tensor([(height, width)] * num_images, dtype=torch.int32), {})
    return inputs


def _zero_batch(num_images: int, channels: int, size: Size) -> Tensor:
    shape = (num_images, channels, *size)
    check_input_size(shape, "Export it for smaller images or batches")
    return torch.zeros(shape)
