"""Writes a detector or a bare RoIHead as one ONNX file."""

import contextlib
import dataclasses
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import onnx
import torch
from torch import nn

from roihead._files import PathLike, atomic_write
from roihead._garbage import collecting_garbage_rarely
from roihead._table import DOMAIN, Kernel, op_table
from roihead.data.categories import ClassMap
from roihead.data.labels import LabelOptions
from roihead.detector import Detector
from roihead.head import RoIHead
from roihead.structures.limits import check_file_size
from roihead.structures.metadata import ONNX_KEY, Metadata, Size

from ..tuning.options import DEFAULT_MAX_DROP, TuningOptions
from .fallbacks import OPSET, attach_fallbacks, inline_fallbacks
from .frames import take_frames
from .half import check_quantised_ranges, use_half
from .inference import refuse_changed_forward
from .inputs import ExportInputs, copy_for_inference, describe, make_export_inputs
from .script_dicts import without_dicts

if TYPE_CHECKING:
    from .int8 import Calibration

_MAX_CAUSE_LENGTH = 300  # how much of torch's error message is repeated


@dataclass(frozen=True)
class _Options:
    """The arguments of `export_onnx` that shape the file, checked against each other."""

    half: bool
    input: str
    size: Size | None
    batch: int | None
    fallback: bool
    int8: PathLike | None
    standard: bool
    tuning: TuningOptions | None
    progress: Callable[[str], None]

    def __post_init__(self) -> None:
        if (self.size and min(self.size) < 1) or (self.batch is not None and self.batch < 1):
            raise ValueError("a fixed size and batch must be at least 1")
        if self.standard and not self.fallback:
            raise ValueError("a standard file is made of the fallback bodies, so it cannot leave them out")

    @property
    def takes_frames(self) -> bool:
        return self.input == "frames"

    @property
    def frame_size(self) -> Size | None:
        return self.size if self.takes_frames else None

    @property
    def precision(self) -> Literal["float32", "float16", "int8"]:
        if self.int8 is not None:
            return "int8"
        return "float16" if self.half else "float32"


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
    digests: bool = True,
    ignore_forward: bool = False,
    tune: PathLike | None = None,
    max_drop: float | None = None,
    split: str | None = None,
    class_map: ClassMap | None = None,
    format: str | None = None,
    angles: str | None = None,
    label_classes: Sequence[str] | None = None,
    report: Callable[[str], None] = print,
    progress: Callable[[str], None] | None = None,
) -> None:
    """Writes one ONNX file for any batch and image size. It runs with or without roihead's op library.

    The op library is the shared library that gives ONNX Runtime roihead's fast kernels. For a runtime without it, the
    file also defines each of roihead's ops in standard ONNX nodes. Such a definition is called a fallback body.

    Args:
        model: an eager detector, from torchvision or from `convert`, or a `RoIHead`, eager or scripted.
            It is left as it was: a copy is exported, in eval mode.
        path: is replaced only if the export succeeds.
        class_names: the classes' names in the order of their labels. The background's may be left out. By default
            those from `load_model`. They are stored in the metadata.
        half: runs the layers and holds the features in fp16. Boxes, scores, inputs and outputs stay in fp32.
        input: with "frames" the one input is uint8 [batch, height, width, 3], and results are in its pixels.
        size: fixes the input's height and width. Frames must have exactly this size. Images are shrunk to fit this
            size if needed, and then padded to it.
        batch: fixes the batch size.
        threshold_inputs: adds the inputs `score_threshold` and `iou_threshold`.
        outputs: extra outputs, out of "class_scores" and "roi_features".
        fallback: False leaves out the standard-ONNX bodies, so that the file needs the op library.
        int8: a folder of typical images, on which to calibrate 8-bit layers. It needs ONNX Runtime. With `half`, the
            other layers are in fp16, and in an engine so are the features between 8-bit layers.
        standard: writes the standard-ONNX bodies in place of roihead's nodes, for runtimes such as OpenVINO.
        digests: False leaves out the digests of the images that the model was trained on.
        ignore_forward: exports a detector although its `forward` has an override or a hook, which the file lacks.
        tune: labelled images. The proposals, pyramid levels and ranks that their validation split does not need are
            dropped. It needs ONNX Runtime.
        max_drop: how far tuning may lower each AP, on a scale from 0 to 1. By default 0.005. What `int8` and `half`
            cost comes on top.
        split, class_map, format, angles, label_classes: for `tune`, as in `roihead.evaluate`, which calls the last
            `classes`.
        report: gets each line of tuning's results.
        progress: gets a line as each stage of the export begins.
    """
    tuning = None
    if tune is not None:
        max_drop = DEFAULT_MAX_DROP if max_drop is None else max_drop
        tuning = TuningOptions(tune, max_drop, split, class_map, LabelOptions(format, angles, label_classes))
    elif any(value is not None for value in (max_drop, split, class_map, format, angles, label_classes)):
        raise ValueError("max_drop, split, class_map, format, angles and label_classes are for tuning. Give tune=")
    options = _Options(half, input, size, batch, fallback, int8, standard, tuning, progress or (lambda line: None))
    _check_model(model, options)
    if not ignore_forward:
        refuse_changed_forward(model)
    with atomic_write(path) as draft, torch.no_grad():
        inference_model = copy_for_inference(model)
        if size and not options.takes_frames and isinstance(inference_model, Detector):
            _set_canvas(inference_model, size)
        metadata = dataclasses.replace(
            describe(inference_model, class_names, digests),
            precision=options.precision,
            exact_frames=options.takes_frames,
        )
        if options.takes_frames:
            _check_can_take_frames(inference_model, metadata, size)

        def inputs_of(module: Detector | RoIHead) -> ExportInputs:
            image_size = _fixed_image_size(metadata, options)
            return make_export_inputs(module, metadata, batch, image_size, threshold_inputs, outputs)

        # All that can fail quickly comes before the tuning and the export, which are slow.
        export_inputs = inputs_of(inference_model)
        calibration = _open_calibration(inference_model, export_inputs, metadata, options)
        if tuning is None:
            _write(_make_proto(export_inputs, metadata, options, calibration), metadata, draft)
            return

        from ..tuning.checking import check_can_score_file, score_file
        from ..tuning.data import TuningData
        from ..tuning.search import tune_detector

        assert isinstance(inference_model, Detector)
        # With `digests=False` only the file goes without them. Tuning must still know the training images.
        data = TuningData(tuning, describe(inference_model, class_names), Path(path))
        check_can_score_file(data, options.frame_size, fallback)
        tuned, record = tune_detector(inference_model, data, tuning.max_drop, report)
        metadata = dataclasses.replace(metadata, max_proposals=int(tuned.rpn.max_proposals[1]))
        proto = _make_proto(inputs_of(tuned), metadata, options, calibration)
        _write(proto, metadata, draft)
        options.progress("scoring the file")
        _write(proto, dataclasses.replace(metadata, tuning=score_file(draft, data, record, report)), draft)


def _write(proto: onnx.ModelProto, metadata: Metadata, path: Path) -> None:
    onnx.helper.set_model_props(proto, {ONNX_KEY: metadata.to_json()})
    path.write_bytes(proto.SerializeToString())


@contextlib.contextmanager
def hide_exporter_warnings() -> Iterator[None]:
    """Hides torch's warnings about its exporters and about TorchScript, which a user cannot act on."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            yield
    finally:
        logger.setLevel(level)


def _is_head(model: nn.Module) -> bool:
    if isinstance(model, torch.jit.ScriptModule):  # scripting loses the class, so look for a head's attributes
        return hasattr(model, "box_roi_pool") and hasattr(model, "strides")
    return isinstance(model, RoIHead)


def _takes_proposals(model: nn.Module) -> bool:
    """Returns whether the model is a detector that takes precomputed proposals, in place of running an RPN."""
    return isinstance(model, Detector) and model.rpn.takes_proposals


def _check_model(model: nn.Module, options: _Options) -> None:
    """Refuses a model that cannot be exported with these options."""
    is_head = _is_head(model)
    if isinstance(model, torch.jit.ScriptModule) and not is_head:
        raise TypeError(
            "a scripted detector cannot be exported, since neither exporter takes a scripted FPN. Pass the eager "
            "module that was scripted: it shares its parameters. Or load its state_dict into an eager one"
        )
    if options.input not in ("images", "frames") or (options.takes_frames and is_head):
        raise ValueError(f"input must be 'images' or, for a whole detector, 'frames', not {options.input!r}")
    if options.int8 is not None and (is_head or _takes_proposals(model)):
        raise ValueError("--int8 is for a whole detector with an RPN")
    if options.tuning is not None and (is_head or _takes_proposals(model)):
        raise ValueError("--tune is for a whole detector with an RPN")
    # Refuse a model that is too large for one ONNX file now, rather than after the slow export.
    bytes_per_parameter = 2 if options.precision == "float16" else 4
    check_file_size(bytes_per_parameter * sum(parameter.numel() for parameter in model.parameters()))


def _check_can_take_frames(model: Detector | RoIHead, metadata: Metadata, size: Size | None) -> None:
    assert isinstance(model, Detector)
    if not metadata.pixel_format.is_default:
        raise ValueError("frames are 8-bit RGB, but this model has bands or a range of its own. Export it for images")
    if _takes_proposals(model):
        raise ValueError("this model takes proposals, so it cannot take frames. Export it for images")
    has_resize_rule = model.transform.min_size[-1] or model.transform.fixed_size
    if not has_resize_rule and not size:
        raise ValueError("this model does not resize, so it takes frames only of a fixed --size")


def _set_canvas(detector: Detector, size: Size) -> None:
    """Makes the detector pad every batch to `size`."""
    height, width = size
    multiple = detector.transform.size_multiple
    if height % multiple or width % multiple:
        raise ValueError(f"the size {height}x{width} must be a multiple of {multiple} each way")
    min_height, min_width = detector.transform.fixed_size or (0, 0)
    if height < min_height or width < min_width:
        raise ValueError(f"the size {height}x{width} is less than the model's fixed size, {min_height}x{min_width}")
    detector.transform.canvas = (height, width)


def _fixed_image_size(metadata: Metadata, options: _Options) -> Size | None:
    """Returns the height and width of the padded images that reach the backbone, if the options fix them."""
    if options.frame_size and metadata.resize:
        return metadata.padded(metadata.resize.size_for(*options.frame_size))
    return options.size


def _open_calibration(
    model: Detector | RoIHead, export_inputs: ExportInputs, metadata: Metadata, options: _Options
) -> "Calibration | None":
    if options.int8 is None:
        return None
    from .int8 import Calibration

    assert isinstance(model, Detector)
    return Calibration(options.int8, model, metadata, export_inputs, options.frame_size)


@collecting_garbage_rarely()
def _make_proto(
    export_inputs: ExportInputs, metadata: Metadata, options: _Options, calibration: "Calibration | None"
) -> onnx.ModelProto:
    """Runs torch's exporter, and then rewrites its graph as the options ask."""
    options.progress("exporting the graph")
    try:
        proto = (
            _export_scripted(export_inputs)
            if isinstance(export_inputs.module.model, torch.jit.ScriptModule)
            else _export_eager(export_inputs)
        )
    except torch.onnx.OnnxExporterError as error:
        first_line = str(error.__cause__ or error).strip().partition("\n")[0]
        advice = "" if options.size else ". Some backbones export only at a fixed --size and --batch"
        raise RuntimeError(f"torch cannot export this model: {first_line[:_MAX_CAUSE_LENGTH]}{advice}") from error
    _check_attributes(proto.graph)

    if calibration is not None:
        from .int8 import use_int8

        options.progress("calibrating the 8-bit layers")
        proto = use_int8(proto, calibration, keeps_float_pooling=options.standard)
        if options.half:  # now, and not when an engine is built
            check_quantised_ranges(proto.graph)
    if options.half:
        use_half(proto)
    if options.takes_frames:
        take_frames(proto.graph, metadata, options.batch, options.size)
    if options.fallback:
        attach_fallbacks(proto)
    if options.standard:
        proto = inline_fallbacks(proto)
    return proto


def _check_attributes(graph: onnx.GraphProto) -> None:
    """Checks the attributes of roihead's nodes against each op's limits.

    Exporting runs no kernel, so a bad value would otherwise show only when the file is loaded.
    """
    for node in graph.node:
        if node.domain != DOMAIN:
            continue
        op = op_table()[node.op_type]
        stored = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        values = []
        for attribute in op.attributes:
            value = attribute.value_in(stored)
            values.append(value if attribute.is_list else [value])
        Kernel(op, values, on_cuda=False)  # the constructor raises ValueError for a bad attribute


def _export_eager(export_inputs: ExportInputs) -> onnx.ModelProto:
    """Exports with the exporter that is built on `torch.export`."""
    # Dim.AUTO lets an axis stay fixed, since a backbone may be made for one size. The axes are named afterwards. The
    # module's `forward` has the one parameter `*inputs`, so the inputs' dynamic axes go into one inner tuple.
    dynamic_shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for _, axes in export_inputs.inputs.values())
    program = torch.onnx.export(
        export_inputs.module,
        tuple(example for example, _ in export_inputs.inputs.values()),
        input_names=list(export_inputs.inputs),
        dynamic_shapes=(dynamic_shapes,),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None

    # The exporter names inner values after their ops, so an inner value may already have an output's name, such as
    # "keypoints". Those values are renamed before the outputs get their names.
    graph = program.model.graph
    output_names = export_inputs.module.output_names()
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.name in output_names:
                value.name = f"{value.name}.inner"
    for value, name in zip(graph.outputs, output_names, strict=True):
        value.name = name

    proto: onnx.ModelProto = program.model_proto
    _name_axes(proto.graph, export_inputs)
    for proto_node in proto.graph.node:
        del proto_node.metadata_props[:]  # stack traces, with the paths of the exporting machine
    return proto


def _export_scripted(export_inputs: ExportInputs) -> onnx.ModelProto:
    """Exports with the TorchScript exporter."""
    examples = tuple(example for example, _ in export_inputs.inputs.values())
    traced = without_dicts(torch.jit.trace(export_inputs.module, examples, check_trace=False))

    output_names = export_inputs.module.output_names()
    _, batch_axis = export_inputs.inputs["image_sizes"]  # empty if the batch size is fixed
    dynamic_axes = {name: axes for name, (_, axes) in export_inputs.inputs.items()}
    dynamic_axes |= dict.fromkeys(output_names, batch_axis)
    file = io.BytesIO()
    torch.onnx.export(
        traced,
        examples,
        file,  # type: ignore[arg-type]
        input_names=list(export_inputs.inputs),
        output_names=output_names,
        dynamic_axes=dynamic_axes,
        opset_version=OPSET,
        dynamo=False,
    )
    proto = onnx.load_from_string(file.getvalue())

    # This exporter forgets the fixed sizes of the outputs, so they are copied from a run on the examples.
    for output, example in zip(proto.graph.output, export_inputs.module(*examples), strict=True):
        for axis, size in enumerate(example.shape):
            if axis not in batch_axis:
                output.type.tensor_type.shape.dim[axis].dim_value = size
    return proto


def _name_axes(graph: onnx.GraphProto, export_inputs: ExportInputs) -> None:
    """Replaces the exporter's symbols for the dynamic axes with names such as "batch" and "height"."""
    name_of_symbol = {}
    for value in graph.input:
        _, axis_names = export_inputs.inputs[value.name]
        for axis, name in axis_names.items():
            symbol = value.type.tensor_type.shape.dim[axis].dim_param
            if symbol:
                name_of_symbol[symbol] = name
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param in name_of_symbol:
                dimension.dim_param = name_of_symbol[dimension.dim_param]
