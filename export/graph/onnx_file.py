"""Writes a detector or a bare RoIHead as one ONNX file."""

import contextlib
import dataclasses
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Literal

import onnx
import torch
from torch import nn

from roihead._files import PathLike, atomic_write
from roihead._table import DOMAIN, Kernel, op_table
from roihead.detector import Detector
from roihead.head import RoIHead
from roihead.structures.limits import check_file_size
from roihead.structures.metadata import ONNX_KEY, Size

from .fallbacks import OPSET, attach_fallbacks, inlined
from .frames import take_frames
from .half import use_half
from .inputs import Job, describe, for_inference, make_job
from .script_dicts import without_dicts


def export_onnx(
    model: nn.Module,
    path: PathLike,
    *,
    class_names: Sequence[str] | None = None,
    half: bool = False,
    input: Literal["images", "frames"] = "images",
    size: Size | None = None,
    batch: int | None = None,
    threshold_inputs: bool = False,
    outputs: Sequence[str] = (),
    fallback: bool = True,
    int8: PathLike | None = None,
    standard: bool = False,
) -> None:
    """Writes one ONNX file for any batch and image size. It runs with roihead's op library, and without it.

    Args:
        model: an eager detector, from torchvision or from `convert`, or a `RoIHead`, eager or scripted.
            It is left as it was: a copy is exported, in eval mode.
        path: is replaced only if the export succeeds.
        class_names: by label, with the background's. They are stored in the metadata.
        half: runs the layers and holds the features in fp16. Boxes, scores, inputs and outputs stay in fp32.
        input: with "frames" the one input is uint8 [batch, height, width, 3], and results are in its pixels.
        size: fixes the input's height and width. Frames must have it. Images are padded to it, and shrink to fit.
        batch: fixes the batch size.
        threshold_inputs: adds the inputs `score_threshold` and `iou_threshold`.
        outputs: further ones, of "class_scores" and "roi_features".
        fallback: False leaves out the standard-ONNX bodies, so that the file needs the op library.
        int8: a folder of typical images, on which to calibrate 8-bit layers. It needs ONNX Runtime.
        standard: writes those bodies in place of roihead's nodes, for runtimes such as OpenVINO.
    """
    scripted = isinstance(model, torch.jit.ScriptModule)
    is_head = isinstance(model, RoIHead) or (scripted and hasattr(model, "box_roi_pool") and hasattr(model, "strides"))
    if scripted and not is_head:
        raise TypeError(
            "a scripted detector cannot be exported, since neither exporter takes a scripted FPN. Pass the eager "
            "module that was scripted: it shares its parameters. Or load its state_dict into an eager one"
        )
    if input not in (("images",) if is_head else ("images", "frames")):
        raise ValueError(f"input must be 'images' or, for a whole detector, 'frames', not {input!r}")
    if min(*size or (1, 1), 1 if batch is None else batch) < 1:
        raise ValueError("a fixed size and batch must be at least 1")
    if int8 is not None and (half or is_head or hasattr(getattr(model, "rpn", None), "is_given")):
        raise ValueError("--int8 is for a whole detector with an RPN, and does not go with --half")
    if standard and not fallback:
        raise ValueError("a standard file is made of the fallback bodies, so it cannot leave them out")
    check_file_size((2 if half else 4) * sum(parameter.numel() for parameter in model.parameters()))
    with atomic_write(path) as draft, torch.no_grad():
        own = for_inference(model)
        if size and input == "images" and isinstance(own, Detector):
            _set_canvas(own, size)
        metadata = dataclasses.replace(
            describe(own, class_names),
            precision="int8" if int8 is not None else "float16" if half else "float32",
            exact_frames=input == "frames",
        )
        if input == "frames" and not metadata.pixel_format.is_plain:
            raise ValueError(
                "frames are 8-bit RGB, but this model has bands or a range of its own. Export it for images"
            )
        if input == "frames" and isinstance(own, Detector):
            if hasattr(own.rpn, "is_given"):
                raise ValueError("this model takes proposals, so it cannot take frames. Export it for images")
            if not (size or own.transform.min_size[-1] or own.transform.fixed_size):
                raise ValueError("this model does not resize, so it takes frames only of a fixed --size")
        padded = size
        if size and input == "frames" and metadata.resize:
            padded = metadata.padded(metadata.resize.size_for(*size))
        job = make_job(own, metadata, batch, padded, threshold_inputs, outputs)
        if int8 is not None:
            from .int8 import Calibration, use_int8

            assert isinstance(own, Detector)
            calibration = Calibration(int8, own, metadata, job, size if input == "frames" else None)
        try:
            proto = _export_scripted(job) if scripted else _export_eager(job)
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
            advice = "" if size else ". Some backbones export only at a fixed --size and --batch"
            raise RuntimeError(f"torch cannot export this model: {cause}{advice}") from error
        _check_attributes(proto.graph)
        if half:
            use_half(proto)
        if int8 is not None:
            proto = use_int8(proto, calibration, keeps_float_pooling=standard)
        if input == "frames":
            take_frames(proto.graph, metadata, batch, size)
        if fallback:
            attach_fallbacks(proto)
        if standard:
            proto = inlined(proto)
        onnx.helper.set_model_props(proto, {ONNX_KEY: metadata.to_json()})
        draft.write_bytes(proto.SerializeToString())


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides torch's notes on its exporters and on TorchScript, which are nothing that a user can act on."""
    logger = logging.getLogger("torch.onnx")
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


def _set_canvas(detector: Detector, size: Size) -> None:
    multiple, stretched = detector.transform.size_multiple, detector.transform.fixed_size or (0, 0)
    if size[0] % multiple or size[1] % multiple:
        raise ValueError(f"the size {size[0]}x{size[1]} must be a multiple of {multiple} each way")
    if size[0] < stretched[0] or size[1] < stretched[1]:
        raise ValueError(f"the size {size[0]}x{size[1]} is less than the model's own, {stretched[0]}x{stretched[1]}")
    detector.transform.canvas = size[0], size[1]


def _check_attributes(graph: onnx.GraphProto) -> None:
    """Exporting runs no kernel, so a value past an op's limit would otherwise show only when the file is loaded."""
    for node in (node for node in graph.node if node.domain == DOMAIN):
        op, stored = op_table()[node.op_type], {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        Kernel(op, [a.value_in(stored) if a.is_list else [a.value_in(stored)] for a in op.attributes], on_cuda=False)


def _export_eager(job: Job) -> onnx.ModelProto:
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
    for value in (
        value for node in graph.all_nodes() for value in node.outputs if value.name in job.module.output_names()
    ):
        value.name = f"{value.name}.inner"
    for value, name in zip(graph.outputs, job.module.output_names(), strict=True):
        value.name = name
    proto: onnx.ModelProto = program.model_proto
    _name_axes(proto.graph, job)
    for node in proto.graph.node:  # stack traces, with the paths of the exporting machine
        del node.metadata_props[:]
    return proto


def _export_scripted(job: Job) -> onnx.ModelProto:
    file = io.BytesIO()
    examples = tuple(example for example, _ in job.inputs.values())
    traced = torch.jit.trace(job.module, examples, check_trace=False)
    if any(hasattr(part, "is_long_form") for part in job.module.modules()):
        traced = without_dicts(traced)
    torch.onnx.export(
        traced,
        examples,
        file,  # type: ignore[arg-type]
        input_names=list(job.inputs),
        output_names=job.module.output_names(),
        dynamic_axes={name: axes for name, (_, axes) in job.inputs.items()}
        | dict.fromkeys(job.module.output_names(), job.inputs["image_sizes"][1]),
        opset_version=OPSET,
        dynamo=False,
    )
    proto = onnx.load_from_string(file.getvalue())
    for value, example in zip(proto.graph.output, job.module(*examples), strict=True):  # which this exporter forgets
        for axis, size in enumerate(example.shape):
            if axis not in job.inputs["image_sizes"][1]:
                value.type.tensor_type.shape.dim[axis].dim_value = size
    return proto


def _name_axes(graph: onnx.GraphProto, job: Job) -> None:
    renamed = {}
    for value in graph.input:
        for axis, name in job.inputs[value.name][1].items():
            if symbol := value.type.tensor_type.shape.dim[axis].dim_param:
                renamed[symbol] = name
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param in renamed:
                dimension.dim_param = renamed[dimension.dim_param]
