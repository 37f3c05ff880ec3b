"""Moves a graph's layers and features to fp16.

The rewrite works on the exported graph, where the constants of frozen normalisation have already been computed in fp32.
Convolutions and linear layers always run in fp16. Their results stay in fp16 through the kinds of node that are listed
below, and through roihead's poolers. Every other node, and so every box, score and output, stays in fp32.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxscript.optimizer import remove_unused_nodes

from roihead._table import DOMAIN, op_table

_FLOAT = onnx.TensorProto.FLOAT
_HALF = onnx.TensorProto.FLOAT16

_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_ACTIVATIONS = {"Relu", "LeakyRelu", "HardSigmoid", "HardSwish"}
_RESAMPLING = {"MaxPool", "AveragePool", "GlobalAveragePool", "Resize"}
_RESHAPING = {"Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Identity"}
# Nodes whose output has the type of their first input, and nodes whose output and inputs all share one type.
_TYPED_BY_FIRST_INPUT = _ACTIVATIONS | _RESAMPLING | _RESHAPING
_TYPED_BY_ALL_INPUTS = {"Add", "Sub", "Mul", "Clip", "Concat"}


def use_half(model: onnx.ModelProto) -> None:
    """Rewrites a model for fp16, in place.

    Each value that can be fp16 gets a version named `<name>.half`. The fp16 version is cast back to fp32 under the old
    name, for any node that needs fp32. The casts that no node reads are removed at the end.
    """
    graph = model.graph
    constants = _find_constants(graph)
    _fold_reshapes(graph, constants)
    value_infos = {value.name: value for value in graph.value_info}
    computed_in_half: set[str] = set()
    available_in_half: set[str] = set()  # the values computed in fp16, and the fp32 values with an fp16 copy
    nodes = []

    for node in graph.node:
        input_indices, output_indices = _half_ports(node, computed_in_half, set(constants))
        for index in input_indices:
            name = node.input[index]
            node.input[index] = _half_name(name)
            if name in available_in_half:
                continue
            available_in_half.add(name)
            if name in constants:
                graph.initializer.append(_constant_to_half(constants[name], name))
            else:
                nodes.append(helper.make_node("Cast", [name], [_half_name(name)], to=_HALF))
        nodes.append(node)
        for index in output_indices:
            name = node.output[index]
            node.output[index] = _half_name(name)
            nodes.append(helper.make_node("Cast", [_half_name(name)], [name], to=_FLOAT))
            computed_in_half.add(name)
            available_in_half.add(name)
            if name in value_infos:  # no runtime can infer the shapes of roihead's ops
                graph.value_info.append(_value_info_to_half(value_infos[name]))

    del graph.node[:]
    graph.node.extend(nodes)
    remove_unused_nodes(model)


def _half_name(name: str) -> str:
    return f"{name}.half"


def _find_constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Returns the initializers and the tensors of Constant nodes, by name."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Constant" and attribute.HasField("t"):
                constants[node.output[0]] = attribute.t
    return constants


def _fold_reshapes(graph: onnx.GraphProto, constants: dict[str, onnx.TensorProto]) -> None:
    """Replaces each Reshape of a constant with its result, which is also added to `constants`.

    A deformable convolution reshapes its weight, and the exporter folds the Reshape only if the weight is small.
    """
    reshapes = [node for node in graph.node if node.op_type == "Reshape" and set(node.input) <= constants.keys()]
    for node in reshapes:
        values = numpy_helper.to_array(constants[node.input[0]])
        shape = numpy_helper.to_array(constants[node.input[1]])
        if 0 in shape:  # in ONNX a 0 may mean "keep this axis of the input", which NumPy would misread
            continue
        graph.initializer.append(numpy_helper.from_array(values.reshape(shape), node.output[0]))
        constants[node.output[0]] = graph.initializer[-1]
        graph.node.remove(node)


def _half_ports(node: onnx.NodeProto, computed_in_half: set[str], constants: set[str]) -> tuple[list[int], list[int]]:
    """Returns the indices of the node's inputs that become fp16, and the indices of its outputs that become fp16.

    - For one of roihead's ops, the features become fp16. Boxes and indices keep their types.
    - A layer with constant weights runs wholly in fp16.
    - A node such as Add runs in fp16 if all its inputs, other than constants, were computed in fp16.
    - A node such as Relu runs in fp16 if its first input was computed in fp16.
    - A Shape reads the fp16 version of its input, so that no cast is needed for a shape alone.
    """
    present_inputs = [index for index, name in enumerate(node.input) if name]  # an optional one may be left out
    if node.domain == DOMAIN:
        op = op_table()[node.op_type]
        inputs = [index for index in present_inputs if op.input(index).role == "features"]
        outputs = [index for index, port in enumerate(op.outputs) if port.role == "features"]
        return inputs, outputs
    if node.op_type in _LAYERS and node.input[1] in constants:
        return present_inputs, [0]
    if node.op_type in _TYPED_BY_ALL_INPUTS:
        variable_inputs = {node.input[index] for index in present_inputs} - constants
        if variable_inputs and variable_inputs <= computed_in_half:
            return present_inputs, [0]
    if node.op_type in _TYPED_BY_FIRST_INPUT and node.input[0] in computed_in_half:
        return [0], [0]
    if node.op_type == "Shape" and node.input[0] in computed_in_half:
        return [0], []
    return [], []


def _constant_to_half(tensor: onnx.TensorProto, name: str) -> onnx.TensorProto:
    values = numpy_helper.to_array(tensor)
    largest = np.abs(values[np.isfinite(values)]).max(initial=0)
    if largest > np.finfo(np.float16).max:
        raise ValueError(f"{name} holds {largest:.3g}, which is too large for fp16. Export without --half")
    return numpy_helper.from_array(values.astype(np.float16), _half_name(name))


def _value_info_to_half(value_info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    half_info = onnx.ValueInfoProto()
    half_info.CopyFrom(value_info)
    half_info.name = _half_name(value_info.name)
    half_info.type.tensor_type.elem_type = _HALF
    return half_info
