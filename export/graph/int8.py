"""Moves a graph's layers and features to 8 bits, with ONNX Runtime's quantiser.

Activations are uint8, which x86 needs, and weights have 7 bits, so that sums cannot saturate on a CPU without VNNI.
The last layers stay in floats, since they are small and give the boxes and scores themselves.
"""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnxscript.optimizer import remove_unused_nodes

from roihead._files import PathLike
from roihead._table import DOMAIN, op_table
from roihead.data.images import ImageSet, find_images
from roihead.data.pixels import to_floats
from roihead.detector import Detector
from roihead.structures.metadata import Metadata, Size

from .fallbacks import attach_fallbacks
from .inputs import Job

try:
    from onnxruntime import quantization
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("--int8 needs ONNX Runtime. Install roihead's extra `cpu` or `gpu`") from error

_MAX_IMAGES = 64
_LAYERS = ("Conv", "Gemm", "MatMul")
_UNARY = ("Relu", "MaxPool", "Resize", "Reshape", "Flatten")
_POOLER = "pyramid_roi_align"


class Calibration:
    """The graph's inputs for images that are spread evenly over a folder, as the quantiser reads them."""

    def __init__(
        self, folder: PathLike, model: Detector, metadata: Metadata, job: Job, frame_size: Size | None
    ) -> None:
        paths = find_images([Path(folder)])
        self._images = ImageSet(paths[:: -(-len(paths) // _MAX_IMAGES)], None, metadata.pixel_format)
        self._feeds = self._read(model, job, frame_size)

    def _read(self, model: Detector, job: Job, frame_size: Size | None) -> Iterator[dict[str, Any]]:
        examples, (images, axes) = {name: value for name, (value, _) in job.inputs.items()}, job.inputs["images"]
        for _, pixels in self._images:
            image = torch.from_numpy(to_floats(pixels)).permute(2, 0, 1)
            image = torch.nn.functional.interpolate(image[None], frame_size)[0] if frame_size else image
            batch, sizes = model.transform([image] * (1 if 0 in axes else len(images)), normalise=False)
            own = {"images": batch, "image_sizes": torch.tensor(sizes, dtype=torch.int32)}
            yield {name: value.numpy() for name, value in (examples | own).items()}
        if len(self._images.failed) == len(self._images.ids):
            raise ValueError("none of the images for --int8 can be read")

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def use_int8(model: onnx.ModelProto, calibration: Calibration, keeps_float_pooling: bool) -> onnx.ModelProto:
    _fold_normalisation(model)
    chosen = _chosen(model.graph)
    kinds = sorted({node.op_type for node in chosen})
    ranges = _ranges(model, calibration, kinds)
    _share_scales(model.graph, ranges)
    options = {"QuantizeBias": False, "ForceQuantizeNoInputCheck": True}
    types = quantization.QuantType.QInt8, quantization.QuantType.QUInt8
    quantiser = quantization.QDQQuantizer(
        model, True, True, *types, ranges, [x.name for x in chosen], [], kinds, options
    )
    logging.disable(logging.WARNING)  # it tells the root logger of each tensor whose type it does not know
    try:
        result: onnx.ModelProto = quantiser.quantize_model()
    finally:
        logging.disable(logging.NOTSET)
    if not keeps_float_pooling:
        _pool_in_8_bits(result.graph)
    remove_unused_nodes(result)
    return result


def _readers(graph: onnx.GraphProto) -> dict[str, list[onnx.NodeProto]]:
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    return readers


def _fold_normalisation(model: onnx.ModelProto) -> None:
    """A frozen BatchNorm is a Mul and an Add after its convolution. Runtimes fold those only in floats."""
    graph = model.graph
    constants, readers = {tensor.name: tensor for tensor in graph.initializer}, _readers(graph)
    for conv in [node for node in graph.node if node.op_type == "Conv" and set(node.input[1:]) <= constants.keys()]:
        weight, *given = (numpy_helper.to_array(constants[name]) for name in conv.input[1:])
        bias, output = given[0] if given else np.zeros(len(weight), weight.dtype), conv.output[0]
        while len(after := readers[conv.output[0]]) == 1 and after[0].op_type in ("Mul", "Add"):
            other = constants.get(after[0].input[1])
            if other is None or tuple(other.dims) != (1, len(weight), 1, 1):
                break
            values = numpy_helper.to_array(other).ravel()
            weight, bias = (
                (weight * values[:, None, None, None], bias * values)
                if after[0].op_type == "Mul"
                else (weight, bias + values)
            )
            conv.output[0] = after[0].output[0]
            graph.node.remove(after[0])
        if conv.output[0] != output:
            conv.input[1:] = f"{output}.weight", f"{output}.bias"
            graph.initializer.extend(map(numpy_helper.from_array, (weight, bias), conv.input[1:]))
    remove_unused_nodes(model)


def _chosen(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The layers but the last, and what lies between them."""
    constants = {tensor.name for tensor in graph.initializer}
    exact, wanted = {value.name for value in graph.output}, set[str]()  # what leads to results, and to 8-bit readers
    layers = set()
    for node in reversed(graph.node):
        if node.domain == DOMAIN and "proposals" not in node.op_type:  # which the head corrects
            roles = [op_table()[node.op_type].input(index).role for index in range(len(node.input))]
            exact |= {name for name, role in zip(node.input, roles, strict=True) if role != "features"}
            wanted |= set(node.input[2:]) if node.op_type == _POOLER else set()
        elif node.op_type in (*_LAYERS, "ConvTranspose"):
            if node.op_type in _LAYERS and node.input[1] in constants and node.output[0] not in exact:
                layers.add(node.name)
                wanted.add(node.input[0])
        elif node.op_type != "Shape" and node.domain != DOMAIN:
            exact |= set(node.input) if exact.intersection(node.output) else set()
            wanted |= set(node.input) if wanted.intersection(node.output) else set()
    chosen, narrow = [], set[str]()
    for node in graph.node:
        inputs = node.input if node.op_type == "Add" else node.input[:1]
        follows = node.op_type in (*_UNARY, "Add") and narrow.issuperset(inputs)
        if node.name in layers or (follows and (node.op_type == "Relu" or node.output[0] in wanted)):
            chosen.append(node)
            narrow.add(node.output[0])
        elif node.op_type == _POOLER:
            narrow.add(node.output[0])
    return chosen


def _ranges(model: onnx.ModelProto, calibration: Calibration, kinds: list[str]) -> Any:
    """The quantiser's session has no op library, so it runs the fallback bodies."""
    runnable = onnx.ModelProto()
    runnable.CopyFrom(model)
    attach_fallbacks(runnable)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(runnable, path := Path(folder, "floats.onnx"))
        calibrator = quantization.create_calibrator(path, kinds, f"{folder}/ranges.onnx")
        calibrator.collect_data(calibration)
        return calibrator.compute_data()


def _share_scales(graph: onnx.GraphProto, ranges: Any) -> None:
    """Gives the pooled maps, and what is pooled from them, one range whose zero point is 128."""
    poolers, readers = [node for node in graph.node if node.op_type == _POOLER], _readers(graph)
    names = [name for node in poolers for name in (*node.input[2:], node.output[0])]
    names += [x.output[0] for name in names for x in readers[name] if x.op_type in _UNARY[1:]]
    known = [name for name in names if name in ranges]
    most = max((np.abs(ranges[name].range_value).max() for name in known), default=0)
    for name in known:
        ranges[name] = type(ranges[name])(lowest=np.array([-most], "f"), highest=np.array([most * 127 / 128], "f"))


def _pool_in_8_bits(graph: onnx.GraphProto) -> None:
    """The Transposes cancel those of a runtime's integer convolutions."""
    makers, constants = {x.output[0]: x for x in graph.node}, {x.name: x for x in graph.initializer}
    shapes = {value.name: value for value in graph.value_info}
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        nodes.append(node)
        sources = [makers[name] for name in node.input[2:]] if node.op_type == _POOLER else []
        if not sources or any(x.op_type != "DequantizeLinear" for x in sources):
            continue
        units = {tuple(numpy_helper.to_array(constants[name]).item() for name in x.input[1:]) for x in sources}
        if len(units) > 1 or units.pop()[1] != 128:
            continue
        pooled = node.output[0]
        node.op_type, node.output[0] = "quantised_roi_align", f"{pooled}.last"
        node.input[2:] = [f"{pooled}.map_{level}" for level in range(len(sources))]
        nodes[-1:-1] = (
            helper.make_node("Transpose", source.input[:1], [name], perm=[0, 2, 3, 1])
            for source, name in zip(sources, node.input[2:], strict=True)
        )
        nodes.append(helper.make_node("Transpose", node.output, [f"{pooled}.first"], perm=[0, 3, 1, 2]))
        nodes.append(helper.make_node("DequantizeLinear", [f"{pooled}.first", *sources[0].input[1:]], [pooled]))
        sides = [size.dim_value or size.dim_param for size in shapes[pooled].type.tensor_type.shape.dim]
        graph.value_info.append(
            helper.make_tensor_value_info(node.output[0], onnx.TensorProto.UINT8, [sides[i] for i in (0, 2, 3, 1)])
        )
    del graph.node[:]
    graph.node.extend(nodes)
