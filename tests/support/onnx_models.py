"""One-node ONNX models of the op cases, and sessions with and without the op library."""

import onnx
import onnxruntime
import pytest
import torch
from roihead.export import attach_fallbacks

import roihead
from roihead._table import op_table
from roihead.ops._library import dtype_name
from roihead.ops._symbolics import _node_attributes

ELEMENT_TYPES = {
    torch.float16: onnx.TensorProto.FLOAT16,
    torch.float32: onnx.TensorProto.FLOAT,
    torch.float64: onnx.TensorProto.DOUBLE,
    torch.bool: onnx.TensorProto.BOOL,
    torch.int32: onnx.TensorProto.INT32,
}


def session(model, library, providers=("CPUExecutionProvider",)):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # so that a sanitizer sees each buffer's end
    if library:
        try:
            options.register_custom_ops_library(roihead.library_path("onnxruntime"))
        except FileNotFoundError as error:
            pytest.skip(str(error))
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, providers=providers)


def run_session(loaded, tensors):
    feed = {value.name: tensor.contiguous().numpy() for value, tensor in zip(loaded.get_inputs(), tensors, strict=True)}
    return [torch.from_numpy(output) for output in loaded.run(None, feed)]


def one_node_model(op, tensors, values, fallbacks=False):
    row = op_table()[op]
    leader = row.features_index()
    features = "float32" if leader is None else dtype_name(tensors[leader].dtype)
    inputs = [
        onnx.helper.make_tensor_value_info(f"in{index}", ELEMENT_TYPES[tensor.dtype], tensor.shape)
        for index, tensor in enumerate(tensors)
    ]
    outputs = [
        onnx.helper.make_tensor_value_info(
            port.name, ELEMENT_TYPES[getattr(torch, port.deployed_dtype(features))], [None] * len(port.shape)
        )
        for port in row.outputs
    ]
    names = [[value.name for value in side] for side in (inputs, outputs)]
    node = onnx.helper.make_node(op, *names, domain="roihead", **_node_attributes(row, values))
    opsets = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid("roihead", 1)]
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], op, inputs, outputs), opset_imports=opsets, ir_version=10
    )
    if fallbacks:
        attach_fallbacks(model)
    return model


def with_fp16_rounding(path):
    """A CPU has no fp16 layers, and ONNX Runtime runs a chain of them in fp32. This rounds after each layer."""
    model, nodes, make = onnx.load(path), [], onnx.helper.make_node
    for index, node in enumerate(model.graph.node):
        name = node.output[0]
        if node.op_type == "Cast" or node.domain or not name.endswith(".half"):
            nodes.append(node)
            continue
        for port, given in enumerate(node.input):
            if given.endswith(".half"):
                node.input[port] = f"{index}.{port}"
                nodes.append(make("Cast", [given], [node.input[port]], to=onnx.TensorProto.FLOAT))
        node.output[0] = f"{name}.exact"
        nodes += [node, make("Cast", [node.output[0]], [name], to=onnx.TensorProto.FLOAT16)]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model
