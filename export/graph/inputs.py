"""What there is to export: a detector or a bare head with flat inputs and outputs, and its metadata."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from roihead.converters import convert
from roihead.detector import Detector, head_of
from roihead.head import RoIHead
from roihead.structures.limits import check_input_size
from roihead.structures.metadata import BUILT_IN_KINDS, Metadata, Resize, Size

from .inference import Inference
from .lean_masks import use_lean_masks

_FIXED_PROPOSALS = 1000

Input = tuple[Tensor, dict[int, str]]  # an example, and the names of its dynamic axes


@dataclass
class Job:
    module: Inference
    inputs: dict[str, Input]


def for_inference(model: nn.Module) -> Detector | RoIHead:
    """A copy on the CPU in fp32, with what only training needs worked out."""
    is_own = isinstance(model, Detector | RoIHead | torch.jit.ScriptModule)
    own = cast(Detector | RoIHead, (copy.deepcopy(model) if is_own else convert(model)).to("cpu", torch.float32).eval())
    for layer in own.modules():
        if hasattr(layer, "is_folded"):  # a convolution that standardises its weights
            layer.fold()  # type: ignore[operator]
    use_lean_masks(head_of(own))
    return own


def describe(model: Detector | RoIHead, class_names: Sequence[str] | None) -> Metadata:
    head = head_of(model)
    if isinstance(model, Detector):
        transform = model.transform
        fixed_size, canvas = (size and list(map(int, size)) for size in (transform.fixed_size, transform.canvas))
        least, most = int(transform.min_size[-1]), int(transform.max_size)
        resize = Resize(least, most, fixed_size, transform.filter, canvas, transform.rounding)  # type: ignore[arg-type]
        metadata = Metadata("detector", len(transform.image_mean), transform.size_multiple, resize=resize)
        told = {name: getattr(transform, name, None) for name in ("bands", "value_range", "tile")}
        metadata = dataclasses.replace(metadata, max_proposals=int(model.rpn.max_proposals[1]), **told)  # type: ignore[arg-type]
    else:
        metadata = Metadata("head", head.in_channels, 1, strides=list(head.strides))
    kinds = getattr(head, "output_kinds", {})  # which a head that an earlier release scripted lacks
    own: Any = {name: kind for name, kind in kinds.items() if name not in BUILT_IN_KINDS}
    has_masks = head.mask_head is not None or "masks" in kinds.values()
    described = dataclasses.replace(
        metadata,
        class_names=None if class_names is None else [str(name) for name in class_names],
        output_kinds=own or None,
        paste=None if not has_masks else "aligned" if head.aligned_masks else "torchvision",
        mask_threshold=getattr(head, "mask_threshold", 0.5) if has_masks else 0.5,
        oriented=getattr(head, "oriented", False),
        num_classes=head.num_classes,
        background=head.num_classes - 1 if head.background_last else 0,
        score_threshold=head.score_thresh,
        iou_threshold=head.nms_thresh,
        max_detections=head.detections_per_img,
    )
    return Metadata.from_json(described.to_json(), "this model")  # so that no file is written that would be refused


def make_job(
    model: Detector | RoIHead,
    metadata: Metadata,
    batch: int | None,
    size: Size | None,
    thresholds: bool,
    details: Sequence[str],
) -> Job:
    """`batch` and the padded `size` are fixed where they are given."""
    head = head_of(model)
    module = Inference(model, thresholds, details).eval()
    # Examples have no size of 1, since torch.export would take that for a constant.
    images = batch or 2

    def example(channels: int, sides: Sequence[float], suffix: str = "") -> Input:
        axes = {} if size else {2: f"height{suffix}", 3: f"width{suffix}"}
        shape = images, channels, *map(math.ceil, sides)
        check_input_size(shape, "Export it for smaller images or batches")
        return torch.zeros(shape), axes

    if rule := metadata.resize:
        longer = min(rule.max_size, 4 * rule.min_size)  # a huge max_size is a way to say that there is none
        sides = size or metadata.padded(rule.fixed_size or (max(rule.min_size, 256), max(longer, 256)))
        inputs = {"images": example(metadata.channels, sides)}
        if module.takes_proposals:
            inputs["proposals"] = torch.zeros(images, metadata.max_proposals or 1, 4), {}
            inputs["proposal_count"] = torch.ones(images, dtype=torch.int32), {}
    else:
        sides = size or (int(max(head.strides) * 4), int(max(head.strides) * 5))
        inputs = {
            f"features_{level}": example(head.in_channels, [side / stride for side in sides], f"_{level}")
            for level, stride in enumerate(head.strides)
        }
        rows, width = _FIXED_PROPOSALS if size else 11, getattr(head.coder, "box_width", 4)
        inputs["proposals"] = torch.zeros(images, rows, width), {} if size else {1: "proposals"}
        inputs["proposal_count"] = torch.full([images], 6, dtype=torch.int32), {}
    inputs["image_sizes"] = torch.tensor([sides] * images, dtype=torch.int32), {}
    if batch is None:
        inputs = {name: (value, {0: "batch"} | axes) for name, (value, axes) in inputs.items()}
    if thresholds:
        inputs["score_threshold"] = torch.tensor([head.score_thresh]), {}
        inputs["iou_threshold"] = torch.tensor([head.nms_thresh]), {}
    return Job(module, inputs)
