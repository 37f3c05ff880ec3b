"""Writes a detector or a bare RoIHead as one ONNX file."""

import copy
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import onnx
import torch
from torch import Tensor, nn

from roihead.converters import convert
from roihead.detector import Detector
from roihead.head import RoIHead

from .fallbacks import OPSET, attach_fallbacks
from .files import PathLike, replacing
from .metadata import ONNX_KEY, Metadata, Resize


@dataclass
class _Job:
    """A model with flat inputs and outputs, and what the exporters need to know of them."""

    module: nn.Module
    inputs: dict[str, tuple[Tensor, dict[int, str]]]  # an example, and the names of its dynamic axes
    outputs: list[str]
    metadata: Metadata


def export_onnx(model: nn.Module, path: PathLike, *, class_names: Sequence[str] | None = None) -> None:
    """Writes one ONNX file for any batch and image size. It runs with roihead's op library, and without it.

    Args:
        model: an eager detector, from torchvision or from `convert`, or a `RoIHead`, eager or scripted.
            It is left as it was: a copy is exported, in eval mode and in fp32.
        path: is replaced only if the export succeeds.
        class_names: by label, with the background's. They are stored in the metadata.
    """
    scripted = isinstance(model, torch.jit.ScriptModule)
    is_head = isinstance(model, RoIHead) or (scripted and hasattr(model, "box_roi_pool") and hasattr(model, "strides"))
    if scripted and not is_head:
        raise TypeError(
            "a scripted detector cannot be exported, since neither exporter takes a scripted FPN. Pass the eager "
            "module that was scripted: it shares its parameters. Or load its state_dict into an eager one"
        )
    with replacing(path) as draft, torch.no_grad():
        model = copy.deepcopy(model) if is_head or isinstance(model, Detector) else convert(model)
        model = model.to("cpu", torch.float32).eval()
        names = None if class_names is None else [str(name) for name in class_names]
        job = _detector_job(model, names) if isinstance(model, Detector) else _head_job(cast(RoIHead, model), names)
        proto = _export_scripted(job) if scripted else _export_eager(job)
        attach_fallbacks(proto)
        onnx.helper.set_model_props(proto, {ONNX_KEY: job.metadata.to_json()})
        draft.write_bytes(proto.SerializeToString())


class _FlatDetector(nn.Module):
    def __init__(self, detector: Detector, outputs: list[str]) -> None:
        super().__init__()
        self.detector = detector
        self.outputs = outputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        found = self.detector.detect(*inputs)
        return tuple(found[name] for name in self.outputs)


class _FlatHead(nn.Module):
    def __init__(self, head: RoIHead) -> None:
        super().__init__()
        self.head = head

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.head.detect_tensors(list(inputs[:-3]), *inputs[-3:]))


def _check_class_names(names: list[str] | None, num_classes: int) -> None:
    if names is not None and len(names) != num_classes:
        raise ValueError(f"got {len(names)} class names, but the model has {num_classes} classes with the background")


def _paste_method(head: RoIHead) -> str | None:
    return None if head.mask_head is None else "aligned" if head.aligned_masks else "torchvision"


def _image_sizes(height: int, width: int) -> tuple[Tensor, dict[int, str]]:
    # Examples have two images, and no size of 1, since torch.export would take that for a constant.
    return torch.tensor([[height, width]] * 2, dtype=torch.int32), {0: "batch"}


def _detector_job(detector: Detector, class_names: list[str] | None) -> _Job:
    _check_class_names(class_names, detector.roi_heads.num_classes)
    transform = detector.transform
    channels, multiple, fixed_size = len(transform.image_mean), transform.size_multiple, transform.fixed_size
    resize = Resize(transform.min_size[-1], transform.max_size, fixed_size and list(fixed_size))
    example_size = fixed_size or (max(resize.min_size, 256), max(resize.max_size, 256))
    height, width = (math.ceil(size / multiple) * multiple for size in example_size)
    inputs = {
        "images": (torch.zeros(2, channels, height, width), {0: "batch", 2: "height", 3: "width"}),
        "image_sizes": _image_sizes(height, width),
    }
    outputs = [name for name in detector.roi_heads.output_names if name != "source"]
    paste = _paste_method(detector.roi_heads)
    metadata = Metadata("detector", channels, multiple, resize=resize, class_names=class_names, paste=paste)
    return _Job(_FlatDetector(detector, outputs).eval(), inputs, outputs, metadata)


def _head_job(head: RoIHead, class_names: list[str] | None) -> _Job:
    _check_class_names(class_names, head.num_classes)
    height, width = (int(max(head.strides) * cells) for cells in (4, 5))
    inputs = {
        f"features_{level}": (
            torch.zeros(2, head.in_channels, int(height / stride), int(width / stride)),
            {0: "batch", 2: f"height_{level}", 3: f"width_{level}"},
        )
        for level, stride in enumerate(head.strides)
    }
    inputs["proposals"] = torch.zeros(2, 11, 4), {0: "batch", 1: "proposals"}
    inputs["proposal_count"] = torch.tensor([11, 6], dtype=torch.int32), {0: "batch"}
    inputs["image_sizes"] = _image_sizes(height, width)
    outputs, paste = list(head.output_names), _paste_method(head)
    metadata = Metadata("head", head.in_channels, 1, strides=list(head.strides), class_names=class_names, paste=paste)
    return _Job(_FlatHead(head).eval(), inputs, outputs, metadata)


def _export_eager(job: _Job) -> onnx.ModelProto:
    # AUTO, since a backbone may be made for one size. The axes are named afterwards.
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for _, axes in job.inputs.values())
    program = torch.onnx.export(
        job.module,
        tuple(example for example, _ in job.inputs.values()),
        input_names=list(job.inputs),
        dynamic_shapes=(shapes,),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    # The exporter names values after their ops, and would not notice that an output's name is taken.
    graph = program.model.graph
    for value in (value for node in graph.all_nodes() for value in node.outputs if value.name in job.outputs):
        value.name = f"{value.name}.inner"
    for value, name in zip(graph.outputs, job.outputs, strict=True):
        value.name = name
    proto: onnx.ModelProto = program.model_proto
    _name_axes(proto.graph, job)
    for node in proto.graph.node:  # stack traces, with the paths of the exporting machine
        del node.metadata_props[:]
    return proto


def _export_scripted(job: _Job) -> onnx.ModelProto:
    file = io.BytesIO()
    examples = tuple(example for example, _ in job.inputs.values())
    torch.onnx.export(
        torch.jit.trace(job.module, examples, check_trace=False),
        examples,
        file,  # type: ignore[arg-type]
        input_names=list(job.inputs),
        output_names=job.outputs,
        dynamic_axes={name: axes for name, (_, axes) in job.inputs.items()}
        | {name: {0: "batch"} for name in job.outputs},
        opset_version=OPSET,
        dynamo=False,
    )
    proto = onnx.load_from_string(file.getvalue())
    for value, example in zip(proto.graph.output, job.module(*examples), strict=True):  # which this exporter forgets
        for dimension, size in zip(value.type.tensor_type.shape.dim[1:], example.shape[1:], strict=True):
            dimension.dim_value = size
    return proto


def _name_axes(graph: onnx.GraphProto, job: _Job) -> None:
    renamed = {}
    for value in graph.input:
        for axis, name in job.inputs[value.name][1].items():
            if symbol := value.type.tensor_type.shape.dim[axis].dim_param:
                renamed[symbol] = name
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param in renamed:
                dimension.dim_param = renamed[dimension.dim_param]
