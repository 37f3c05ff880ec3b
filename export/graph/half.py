"""Moves a graph's layers and features to fp16.

It works on the exported graph, where frozen normalisation has been worked out in fp32 already. Convolutions and linear
layers start fp16, and it lasts through the nodes listed here and through our poolers. Every other node, and so every
box, score and output, stays in fp32.
"""

import numpy as np
import onnx
from onnxscript.optimizer import remove_unused_nodes

from roihead._table import DOMAIN, op_table

from .fallbacks.graph import FLOAT

_HALF = onnx.TensorProto.FLOAT16
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# Nodes whose first input and output share a type, and those where all do.
_UNARY = {
    *("Relu", "LeakyRelu", "HardSigmoid", "HardSwish", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize"),
    *("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Identity"),
}
_UNIFORM = {"Add", "Sub", "Mul", "Clip", "Concat"}


def use_half(model: onnx.ModelProto) -> None:
    """Gives each value that can be fp16 a twin, and casts that back under the old name, for whatever needs fp32."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {
        n.output[0]: a.t for n in graph.node if n.op_type == "Constant" for a in n.attribute if a.HasField("t")
    }
    _fold_reshapes(graph, constants)
    described = {value.name: value for value in graph.value_info}
    computed: set[str] = set()  # in fp16
    twins: set[str] = set()
    nodes = []

    def twin(name: str) -> str:
        if name not in twins and name in constants:
            graph.initializer.append(_narrowed(constants[name], name))
        elif name not in twins:
            nodes.append(onnx.helper.make_node("Cast", [name], [f"{name}.half"], to=_HALF))
        twins.add(name)
        return f"{name}.half"

    for node in graph.node:
        inputs, outputs = _half_ports(node, computed, set(constants))
        for index in inputs:
            node.input[index] = twin(node.input[index])
        nodes.append(node)
        for index in outputs:
            name = node.output[index]
            node.output[index] = f"{name}.half"
            nodes.append(onnx.helper.make_node("Cast", [f"{name}.half"], [name], to=FLOAT))
            computed.add(name)
            twins.add(name)
            if name in described:  # no runtime can infer the shapes of our ops
                graph.value_info.append(described[name])
                graph.value_info[-1].name, graph.value_info[-1].type.tensor_type.elem_type = f"{name}.half", _HALF
    del graph.node[:]
    graph.node.extend(nodes)
    remove_unused_nodes(model)


def _fold_reshapes(graph: onnx.GraphProto, constants: dict[str, onnx.TensorProto]) -> None:
    """A deformable convolution reshapes its weight, and the exporter folds that only for a small one."""
    for node in [node for node in graph.node if node.op_type == "Reshape" and set(node.input) <= constants.keys()]:
        values, shape = (onnx.numpy_helper.to_array(constants[name]) for name in node.input)
        if shape.all():  # a 0 may stand for the input's size
            graph.initializer.append(onnx.numpy_helper.from_array(values.reshape(shape), node.output[0]))
            constants[node.output[0]] = graph.initializer[-1]
            graph.node.remove(node)


def _half_ports(node: onnx.NodeProto, computed: set[str], constants: set[str]) -> tuple[list[int], list[int]]:
    """Which of a node's inputs and outputs become fp16."""
    given = [index for index, name in enumerate(node.input) if name]
    varying = {node.input[index] for index in given} - constants
    if node.domain == DOMAIN:
        op = op_table()[node.op_type]
        outputs = [index for index, port in enumerate(op.outputs) if port.role == "features"]
        return [index for index in given if op.input(index).role == "features"], outputs
    if node.op_type in _LAYERS and node.input[1] in constants:
        return given, [0]
    if node.op_type in _UNIFORM and varying and varying <= computed:
        return given, [0]
    if node.op_type in (*_UNARY, "Shape") and node.input[0] in computed:
        return [0], [0] * (node.op_type != "Shape")
    return [], []


def _narrowed(tensor: onnx.TensorProto, name: str) -> onnx.TensorProto:
    values = onnx.numpy_helper.to_array(tensor)
    if (largest := np.abs(values[np.isfinite(values)]).max(initial=0)) > np.finfo(np.float16).max:
        raise ValueError(f"{name} holds {largest:.3g}, which is too large for fp16. Export without --half")
    return onnx.numpy_helper.from_array(values.astype(np.float16), f"{name}.half")
