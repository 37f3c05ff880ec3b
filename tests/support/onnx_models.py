"""One-node ONNX models of the op cases, and sessions with and without the op library."""

import warnings

import onnx
import onnxruntime
import pytest
import torch

import roihead
from roihead import _native
from roihead._table import op_table
from roihead.export import Predictor, attach_fallbacks
from roihead.ops._library import dtype_name
from roihead.structures.metadata import ONNX_KEY, Metadata, Resize

ELEMENT_TYPES = {
    torch.float16: onnx.TensorProto.FLOAT16,
    torch.float32: onnx.TensorProto.FLOAT,
    torch.float64: onnx.TensorProto.DOUBLE,
    torch.bool: onnx.TensorProto.BOOL,
    torch.int32: onnx.TensorProto.INT32,
    torch.int8: onnx.TensorProto.INT8,
    torch.uint8: onnx.TensorProto.UINT8,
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


def predictor_for(path, library, **options):
    """Returns a Predictor that runs our nodes in the op library or, as if that were not built, in their bodies."""
    if library:
        try:
            roihead.library_path("onnxruntime")
        except FileNotFoundError as error:
            pytest.skip(str(error))
        return Predictor(path, **options)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr(_native, "find_library", lambda stem: None)
        warnings.filterwarnings("ignore", ".*fallback bodies")
        return Predictor(path, **options)


def watch_batches(patch, on_batch):
    """Calls `on_batch` with the number of images before each run of any ONNX Runtime session."""
    run = onnxruntime.InferenceSession.run

    def watched_run(self, outputs, inputs, *options):
        on_batch(len(inputs["images"]))
        return run(self, outputs, inputs, *options)

    patch.setattr(onnxruntime.InferenceSession, "run", watched_run)


def run_session(loaded, tensors):
    feed = {value.name: tensor.contiguous().numpy() for value, tensor in zip(loaded.get_inputs(), tensors, strict=True)}
    return [torch.from_numpy(output) for output in loaded.run(None, feed)]


def one_node_model(op, tensors, values, fallbacks=False):
    row = op_table()[op]
    features_index = row.features_index()
    features = "float32" if features_index is None else dtype_name(tensors[features_index].dtype)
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
    input_names = [value.name for value in inputs]
    output_names = [value.name for value in outputs]
    node = onnx.helper.make_node(op, input_names, output_names, domain="roihead", **row.node_attributes(values))
    opsets = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid("roihead", 1)]
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], op, inputs, outputs), opset_imports=opsets, ir_version=10
    )
    if fallbacks:
        attach_fallbacks(model)
    return model


class _OpsOnlyDetector(torch.nn.Module):
    """Classifies four fixed boxes of each of two images by their colour, and takes their pixels for masks."""

    def __init__(self):
        super().__init__()
        boxes = torch.tensor([[0.0, 0, 9, 9], [10, 2, 20, 12], [2, 11, 12, 22], [13, 13, 23, 23]]).repeat(2, 1)
        self.rois = torch.nn.Buffer(boxes)
        self.index = torch.nn.Buffer(torch.arange(8, dtype=torch.int32) // 4)
        self.proposal_count = torch.nn.Buffer(torch.tensor([4, 4]).int())
        self.deltas = torch.nn.Buffer(torch.zeros(2, 4, 4))
        self.threshold = torch.nn.Buffer(torch.tensor([0.3]))

    def forward(self, images, sizes):
        logits = roihead.ops.pyramid_roi_align([images], self.rois, self.index, [1, 1], [1.0], [])
        masks = roihead.ops.pyramid_roi_align([images], self.rois, self.index, [4, 4], [1.0], [])
        inputs = self.rois.view(2, 4, 4), self.proposal_count, sizes, logits.view(2, 4, 3), self.deltas
        detections = roihead.ops.select_detections(*inputs, self.threshold, self.threshold, 12)
        return detections.boxes, detections.scores, detections.labels, detections.count, masks.view(2, 12, 4, 4)


def write_detector_of_our_ops(path):
    """Writes a detector for a batch of two, in which only roihead's nodes compute anything."""
    torch.onnx.export(
        _OpsOnlyDetector().eval(),
        (torch.zeros(2, 3, 24, 32), torch.zeros(2, 2, dtype=torch.int32)),
        path,
        input_names=["images", "image_sizes"],
        output_names=["boxes", "scores", "labels", "count", "masks"],
        dynamic_shapes=({2: "height", 3: "width"}, {}),
        opset_version=18,
        external_data=False,
        verbose=False,
    )
    model = onnx.load(path)
    metadata = Metadata("detector", 3, 8, Resize(24, 40, None), paste="torchvision")
    onnx.helper.set_model_props(model, {ONNX_KEY: metadata.to_json()})
    onnx.save(model, path)


def with_fp16_rounding(path):
    """Returns the model with a rounding to fp16 after each layer.

    A CPU has no fp16 layers, and ONNX Runtime would otherwise run a whole chain of them in fp32.
    """
    model = onnx.load(path)
    nodes = []
    for index, node in enumerate(model.graph.node):
        name = node.output[0]
        if node.op_type == "Cast" or node.domain or not name.endswith(".half"):
            nodes.append(node)
            continue
        for port, input_name in enumerate(node.input):
            if input_name.endswith(".half"):
                node.input[port] = f"{index}.{port}"
                nodes.append(onnx.helper.make_node("Cast", [input_name], [node.input[port]], to=onnx.TensorProto.FLOAT))
        node.output[0] = f"{name}.exact"
        nodes += [node, onnx.helper.make_node("Cast", [node.output[0]], [name], to=onnx.TensorProto.FLOAT16)]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model
