"""Rewrites the quantisation of an INT8 file for TensorRT, which takes only int8 with a zero point of 0."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def use_signed(graph: onnx.GraphProto) -> None:
    """A range that starts at 0 stands for a ReLU too, which comes back as a node. Such a tensor loses one bit."""
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        zero = (
            constants.get(node.input[2]) if node.op_type.lower().endswith("quantizelinear") and node.input[2:] else None
        )
        if zero is not None and zero.dtype == np.uint8:
            name, reach = node.output[0], 127 if zero == 128 else max(int(zero), 255 - int(zero))
            if node.op_type == "QuantizeLinear" and zero == 0:
                nodes.append(helper.make_node("Relu", node.input[:1], [f"{name}.relu"]))
                node.input[0] = f"{name}.relu"
            scale = np.asarray(constants[node.input[1]] * (reach / 127), np.float32)
            node.input[1:] = f"{name}.scale", f"{name}.zero"
            graph.initializer.append(numpy_helper.from_array(scale, node.input[1]))
            graph.initializer.append(numpy_helper.from_array(np.zeros((), np.int8), node.input[2]))
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
    for value in (
        x.type.tensor_type for x in graph.value_info if x.type.tensor_type.elem_type == onnx.TensorProto.UINT8
    ):
        value.elem_type = onnx.TensorProto.INT8
