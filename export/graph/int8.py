"""Moves a graph's layers and features to 8 bits, with ONNX Runtime's quantiser.

Activations are uint8, which x86 needs. Weights have 7 bits, so that sums cannot saturate on a CPU that lacks the VNNI
instructions. The last layers stay in floats, since they are small and directly give the boxes and scores.

A quantised integer q stands for the real number (q - zero point) * scale.
"""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnxscript.optimizer import remove_unused_nodes

from roihead._files import PathLike
from roihead._numbers import evenly_spaced
from roihead._table import DOMAIN, op_table
from roihead.data.images import Pixels
from roihead.data.images.files import find_images
from roihead.data.images.pixels import to_floats
from roihead.data.images.source import ImageError, read_square
from roihead.data.labels.image_list import unlabelled_dataset
from roihead.data.sample_reader import print_problem
from roihead.detector import Detector
from roihead.inference.input_checks import range_checked_reader
from roihead.inference.tiles import Grid
from roihead.structures.metadata import Metadata, Size

from .editing import consumers_of, producers_of, replace_nodes, sort_nodes
from .fallbacks import attach_fallbacks
from .inputs import ExportInputs
from .quantisation import LAYER_OPS, RANGE_KEEPING_OPS

try:
    from onnxruntime import quantization
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("--int8 needs ONNX Runtime. Install roihead's extra `cpu` or `gpu`") from error

_MAX_IMAGES = 64  # calibration runs the whole model on each image, so a larger folder is sampled
_POOLER_OP = "pyramid_roi_align"
_FIRST_MAP_INPUT = 2  # a pooler's inputs are the boxes, their image indices, and then the feature maps
_CENTRED_ZERO_POINT = 128  # the middle of uint8, and the zero point that the op quantised_roi_align assumes
_TO_CHANNELS_LAST = [0, 2, 3, 1]
_TO_CHANNELS_FIRST = [0, 3, 1, 2]


class Calibration:
    """Feeds the quantiser the graph's inputs, for images or their tiles, spread evenly over a folder."""

    def __init__(
        self,
        folder: PathLike,
        model: Detector,
        metadata: Metadata,
        export_inputs: ExportInputs,
        frame_size: Size | None,
    ) -> None:
        paths = evenly_spaced(find_images([Path(folder)]), _MAX_IMAGES)
        self._samples = unlabelled_dataset(paths).samples()
        # Large images may be shrunk, since only their activations matter. A model that records no training got its
        # range from the user.
        is_range_given = metadata.value_range is not None and metadata.trained_on is None
        self._reader = range_checked_reader(self._samples, metadata, is_range_given, report=print_problem)
        self._tile = metadata.tile
        self._feeds = self._make_feeds(model, export_inputs, frame_size)

    def get_next(self) -> dict[str, Any] | None:
        """Returns the next inputs, or None at the end, as ONNX Runtime's CalibrationDataReader does."""
        return next(self._feeds, None)

    def _make_feeds(
        self, model: Detector, export_inputs: ExportInputs, frame_size: Size | None
    ) -> Iterator[dict[str, Any]]:
        example_inputs = {name: example for name, (example, _) in export_inputs.inputs.items()}
        example_images, dynamic_axes = export_inputs.inputs["images"]
        has_dynamic_batch = 0 in dynamic_axes
        batch_size = 1 if has_dynamic_batch else len(example_images)  # a fixed batch is filled with copies of the image
        for pixels in self._read_pixels():
            image = torch.from_numpy(to_floats(pixels)).permute(2, 0, 1)
            if frame_size:
                image = torch.nn.functional.interpolate(image[None], frame_size)[0]
            batch, sizes = model.transform([image] * batch_size, normalise=False)
            inputs = example_inputs | {"images": batch, "image_sizes": torch.tensor(sizes, dtype=torch.int32)}
            yield {name: tensor.numpy() for name, tensor in inputs.items()}
        if len(self._reader.failed) == len(self._samples):
            raise ValueError("none of the images for --int8 can be read")

    def _read_pixels(self) -> Iterator[Pixels]:
        """Yields each image or, for a model that runs on tiles, the image's share of the tiles to calibrate on."""
        for sample, image in self._reader.read(self._samples):
            if not self._tile:
                yield image.read()
                continue
            grid = Grid(image.size, self._tile, overlap=0)
            count = min(_MAX_IMAGES // len(self._samples), len(grid))
            try:
                for part in range(count):  # from the middle of each part, since the corner of a scene is often blank
                    yield read_square(image, *grid.corner(int((part + 0.5) * len(grid) / count)), self._tile)
            except ImageError as error:  # a large file shows damaged pixels only now
                self._reader.skip(sample.path, error)


def use_int8(model: onnx.ModelProto, calibration: Calibration, keeps_float_pooling: bool) -> onnx.ModelProto:
    """Returns the model with QuantizeLinear and DequantizeLinear nodes around its layers. It also changes `model`.

    With `keeps_float_pooling`, RoIAlign keeps reading float maps, rather than being replaced by the 8-bit op.
    """
    _fold_normalisation(model)
    nodes = _nodes_to_quantise(model.graph)
    op_types = sorted({node.op_type for node in nodes})
    ranges = _measure_ranges(model, calibration, op_types)
    _share_pooler_range(model.graph, ranges)
    quantiser = quantization.QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=True,
        weight_qType=quantization.QuantType.QInt8,
        activation_qType=quantization.QuantType.QUInt8,
        tensors_range=ranges,
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=op_types,
        extra_options={"QuantizeBias": False, "ForceQuantizeNoInputCheck": True},
    )
    logging.disable(logging.WARNING)  # the quantiser warns the root logger of each tensor of unknown type
    try:
        result: onnx.ModelProto = quantiser.quantize_model()
    finally:
        logging.disable(logging.NOTSET)
    if not keeps_float_pooling:
        _pool_in_8_bits(result.graph)
    sort_nodes(result.graph)  # the quantiser puts its nodes last
    remove_unused_nodes(result)
    return result


def _fold_normalisation(model: onnx.ModelProto) -> None:
    """Folds each frozen BatchNorm, which is exported as a Mul and an Add, into the convolution before it.

    A runtime would do this folding itself, but only for a convolution in floats.
    """
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    consumers = consumers_of(graph)
    convolutions = [node for node in graph.node if node.op_type == "Conv" and set(node.input[1:]) <= constants.keys()]
    for conv in convolutions:
        weight = numpy_helper.to_array(constants[conv.input[1]])
        has_bias = len(conv.input) > 2
        bias = numpy_helper.to_array(constants[conv.input[2]]) if has_bias else np.zeros(len(weight), weight.dtype)
        original_output = conv.output[0]
        while len(consumers[conv.output[0]]) == 1:
            [follower] = consumers[conv.output[0]]
            operand = constants.get(follower.input[1]) if follower.op_type in ("Mul", "Add") else None
            if operand is None or tuple(operand.dims) != (1, len(weight), 1, 1):
                break
            per_channel = numpy_helper.to_array(operand).ravel()
            if follower.op_type == "Mul":
                weight = weight * per_channel[:, None, None, None]
                bias = bias * per_channel
            else:
                bias = bias + per_channel
            conv.output[0] = follower.output[0]
            graph.node.remove(follower)
        if conv.output[0] != original_output:
            conv.input[1:] = f"{original_output}.weight", f"{original_output}.bias"
            graph.initializer.append(numpy_helper.from_array(weight, conv.input[1]))
            graph.initializer.append(numpy_helper.from_array(bias, conv.input[2]))
    remove_unused_nodes(model)


def _nodes_to_quantise(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Returns all layers but the last ones, and the nodes between them that can stay in 8 bits."""
    layer_names, feeds_8_bit_op = _find_inner_layers(graph)
    activation_names = _find_mergeable_activations(graph, layer_names)
    nodes = []
    quantised_tensors: set[str] = set()
    for node in graph.node:
        # A node that is not a layer is quantised only if its data inputs already are.
        inputs = node.input if node.op_type == "Add" else node.input[:1]
        leads_to_8_bits = node.op_type in ("Add", *RANGE_KEEPING_OPS) and node.output[0] in feeds_8_bit_op
        benefits_from_8_bits = leads_to_8_bits or node.name in activation_names
        if node.name in layer_names or (benefits_from_8_bits and quantised_tensors.issuperset(inputs)):
            nodes.append(node)
            quantised_tensors.add(node.output[0])
        elif node.op_type == _POOLER_OP:
            quantised_tensors.add(node.output[0])
    return nodes


def _find_mergeable_activations(graph: onnx.GraphProto, layer_names: set[str]) -> set[str]:
    """Returns the names of the activations that the quantiser may remove, since their output's range clips as they do.

    A pooler's maps get a range around 0, so a ReLU before a pooler must stay. TensorRT's form keeps the range only of a
    tensor that an 8-bit layer reads, so any other ReLU6 must stay too.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    consumers = consumers_of(graph)
    names = set()
    for node in graph.node:
        if node.op_type == "Clip":
            lowest = constants.get(node.input[1]) if len(node.input) > 1 else None
            is_relu6 = lowest is not None and numpy_helper.to_array(lowest) == 0
            can_merge = is_relu6 and any(reader.name in layer_names for reader in consumers[node.output[0]])
        else:
            can_merge = node.op_type == "Relu"
        if can_merge and not any(reader.op_type == _POOLER_OP for reader in consumers[node.output[0]]):
            names.add(node.name)
    return names


def _find_inner_layers(graph: onnx.GraphProto) -> tuple[set[str], set[str]]:
    """Finds the layers to quantise, by walking back from the graph's outputs.

    A layer stays in floats if its output reaches a result with no other layer in between. A result is an output of the
    graph, or a box, score or index that one of roihead's ops reads.

    Returns:
        The names of the layers to quantise, and the names of the tensors that lead to such a layer or to a pooler.
    """
    constants = {tensor.name for tensor in graph.initializer}
    feeds_result = {value.name for value in graph.output}
    feeds_8_bit_op: set[str] = set()
    layer_names = set()
    for node in reversed(graph.node):
        if node.domain == DOMAIN:
            # The head refines the proposals, so the RPN's outputs do not count as results and may be quantised.
            if "proposals" in node.op_type:
                continue
            op = op_table()[node.op_type]
            feeds_result.update(name for index, name in enumerate(node.input) if op.input(index).role != "features")
            if node.op_type == _POOLER_OP:
                feeds_8_bit_op.update(node.input[_FIRST_MAP_INPUT:])
        elif node.op_type in LAYER_OPS:
            if node.input[1] in constants and node.output[0] not in feeds_result:
                layer_names.add(node.name)
                feeds_8_bit_op.add(node.input[0])
        elif node.op_type in ("Shape", "ConvTranspose"):
            continue  # the walk stops here: a Shape reads no values, and a ConvTranspose is a float layer
        else:
            if feeds_result.intersection(node.output):
                feeds_result.update(node.input)
            if feeds_8_bit_op.intersection(node.output):
                feeds_8_bit_op.update(node.input)
    return layer_names, feeds_8_bit_op


def _measure_ranges(model: onnx.ModelProto, calibration: Calibration, op_types: list[str]) -> Any:
    """Runs the calibration images through the model, and returns the lowest and highest value of each tensor.

    The quantiser's ONNX Runtime session does not load roihead's ops. It therefore runs a copy of the model in which
    those ops are defined by standard nodes (see fallbacks/).
    """
    runnable = onnx.ModelProto()
    runnable.CopyFrom(model)
    attach_fallbacks(runnable)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "floats.onnx")
        onnx.save(runnable, path)
        calibrator = quantization.create_calibrator(path, op_types, f"{folder}/ranges.onnx")
        calibrator.collect_data(calibration)
        return calibrator.compute_data()


def _share_pooler_range(graph: onnx.GraphProto, ranges: Any) -> None:
    """Gives the maps that the poolers read, and the poolers' results, one shared range whose zero point is 128.

    The 8-bit pooler needs this, since it averages the integers of any level without rescaling them.
    """
    consumers = consumers_of(graph)
    names = []
    for node in graph.node:
        if node.op_type == _POOLER_OP:
            names += [*node.input[_FIRST_MAP_INPUT:], node.output[0]]
    names += [node.output[0] for name in names for node in consumers[name] if node.op_type in RANGE_KEEPING_OPS]
    measured = [name for name in names if name in ranges]
    limit = max((np.abs(ranges[name].range_value).max() for name in measured), default=0)
    # uint8 has 128 steps below the zero point and 127 above it, so the range ends at 127 / 128 of the limit.
    for name in measured:
        range_class = type(ranges[name])
        ranges[name] = range_class(
            lowest=np.array([-limit], np.float32), highest=np.array([limit * 127 / 128], np.float32)
        )


def _pool_in_8_bits(graph: onnx.GraphProto) -> None:
    """Replaces each pooler whose maps share one scale by the op that pools 8-bit maps directly."""
    producers = producers_of(graph)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        if node.op_type == _POOLER_OP:
            dequantisers = [producers[name] for name in node.input[_FIRST_MAP_INPUT:]]
            if _share_a_centred_scale(dequantisers, constants):
                nodes += _quantised_pooler(node, dequantisers, graph)
                continue
        nodes.append(node)
    replace_nodes(graph, nodes)


def _share_a_centred_scale(nodes: list[onnx.NodeProto], constants: dict[str, onnx.TensorProto]) -> bool:
    if any(node.op_type != "DequantizeLinear" for node in nodes):
        return False
    scales = {numpy_helper.to_array(constants[node.input[1]]).item() for node in nodes}
    zero_points = {numpy_helper.to_array(constants[node.input[2]]).item() for node in nodes}
    return len(scales) == 1 and zero_points == {_CENTRED_ZERO_POINT}


def _quantised_pooler(
    pooler: onnx.NodeProto, dequantisers: list[onnx.NodeProto], graph: onnx.GraphProto
) -> list[onnx.NodeProto]:
    """Changes `pooler` into the 8-bit op, and returns it with the nodes that must surround it.

    The 8-bit op takes and gives channels-last tensors, so it stands between Transposes. ONNX Runtime also runs integer
    convolutions channels-last, so its optimiser cancels these Transposes against the convolutions' Transposes.
    """
    output = pooler.output[0]
    channels_last = f"{output}.last"
    channels_first = f"{output}.first"
    maps = [f"{output}.map_{level}" for level in range(len(dequantisers))]
    pooler.op_type = "quantised_roi_align"
    pooler.input[_FIRST_MAP_INPUT:] = maps
    pooler.output[0] = channels_last

    output_info = next(value for value in graph.value_info if value.name == output)
    shape = [axis.dim_value or axis.dim_param for axis in output_info.type.tensor_type.shape.dim]
    transposed_shape = [shape[axis] for axis in _TO_CHANNELS_LAST]
    graph.value_info.append(helper.make_tensor_value_info(channels_last, onnx.TensorProto.UINT8, transposed_shape))

    scale_and_zero_point = dequantisers[0].input[1:]
    return [
        *(
            helper.make_node("Transpose", [dequantiser.input[0]], [name], perm=_TO_CHANNELS_LAST)
            for dequantiser, name in zip(dequantisers, maps, strict=True)
        ),
        pooler,
        helper.make_node("Transpose", [channels_last], [channels_first], perm=_TO_CHANNELS_FIRST),
        helper.make_node("DequantizeLinear", [channels_first, *scale_and_zero_point], [output]),
    ]
