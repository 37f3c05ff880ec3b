"""Writes the text of a model's config.pbtxt."""

import dataclasses
import json

from google.protobuf.text_encoding import CEscape

from roihead.structures.metadata import ONNX_KEY, Metadata, Port

from .service import IMAGE_INPUT
from .settings import Settings

TRITON_TYPES = {
    "float16": "TYPE_FP16",
    "float32": "TYPE_FP32",
    "float64": "TYPE_FP64",
    "int8": "TYPE_INT8",
    "int16": "TYPE_INT16",
    "int32": "TYPE_INT32",
    "int64": "TYPE_INT64",
    "uint8": "TYPE_UINT8",
    "bool": "TYPE_BOOL",
    "string": "TYPE_STRING",
}
NO_BATCHING = 0  # the max_batch_size that turns Triton's batching off
_MAX_QUEUE_DELAY_MICROSECONDS = 1000  # how long Triton holds a request, waiting for others to batch it with
_DYNAMIC_BATCHING = f"dynamic_batching {{ max_queue_delay_microseconds: {_MAX_QUEUE_DELAY_MICROSECONDS} }}"
_ANY_SIZE = -1  # Triton's mark for a dynamic axis


def tensor_model_config(
    name: str, metadata: Metadata, axis_sizes: dict[str | int, int], max_batch: int, op_library: str | None
) -> str:
    """Returns the config of a model that takes tensors, which Triton runs in its own ONNX Runtime or TensorRT.

    For an ONNX file, `op_library` is the file name of the library that gives ONNX Runtime roihead's ops. For a TensorRT
    engine it is None.
    """
    assert metadata.signature is not None
    platform = "tensorrt_plan" if op_library is None else "onnxruntime_onnx"
    lines = [f"name: {quote(name)}", f'platform: "{platform}"', f"max_batch_size: {max_batch}"]
    for port_name, port in metadata.signature["inputs"].items():
        lines.append(f"input {_tensor_config(port_name, port, axis_sizes, max_batch)}")
    for port_name, port in metadata.signature["outputs"].items():
        lines.append(f"output {_tensor_config(port_name, port, axis_sizes, max_batch)}")
    if max_batch != NO_BATCHING:
        lines.append(_DYNAMIC_BATCHING)
    # A bare file name is enough, since serve.sh puts the repository on LD_LIBRARY_PATH.
    if op_library is not None:
        lines.append(f"model_operations {{ op_library_filename: {quote(op_library)} }}")

    resize = metadata.resize
    # The axes of `images` are named height and width, and the axes of `frames` have other names. Only a client that
    # sends `images` resizes them itself, and `canvas` tells that client to shrink each image to fit the bundled size.
    fixes_size_of_images = axis_sizes.keys() == {"height", "width"}
    if resize and fixes_size_of_images:
        resize = dataclasses.replace(resize, canvas=[axis_sizes["height"], axis_sizes["width"]])
    client_metadata = dataclasses.replace(metadata, signature=None, resize=resize).to_json(indent=None)
    lines.append(_parameter(ONNX_KEY, client_metadata))
    return "\n".join(lines) + "\n"


def encoded_model_config(name: str, metadata: Metadata, max_batch: int, settings: Settings) -> str:
    """Returns the config of a model that takes encoded images, which Triton runs in its Python backend."""
    lines = [f"name: {quote(name)}", 'backend: "python"', f"max_batch_size: {max_batch}"]
    # With TYPE_STRING, one request whose string states a wrong length would fail its whole batch inside Triton.
    lines.append(f"input {{ name: {quote(IMAGE_INPUT)} data_type: TYPE_UINT8 dims: [-1] allow_ragged_batch: true }}")
    for port_name, port in encoded_outputs(metadata).items():
        lines.append(f"output {_tensor_config(port_name, port, {}, max_batch)}")
    lines.append(_DYNAMIC_BATCHING)
    lines.append(_parameter("settings", json.dumps(dataclasses.asdict(settings))))
    lines.append(_parameter(ONNX_KEY, dataclasses.replace(metadata, signature=None).to_json(indent=None)))
    return "\n".join(lines) + "\n"


def encoded_outputs(metadata: Metadata) -> dict[str, Port]:
    """Returns the outputs of a model that takes encoded images: the columns of its `Detections`, and three more."""
    assert metadata.signature is not None
    outputs: dict[str, Port] = {}
    for name, port in metadata.signature["outputs"].items():
        if metadata.kinds.get(name) == "masks":
            outputs[name] = _column("string")
        elif name != "count":
            outputs[name] = _column(port["dtype"], *port["shape"][2:])
    for attribute in metadata.attributes or ():
        if attribute.values:
            outputs[attribute.column] = _column("bool" if attribute.type == "boolean" else "string")
    outputs["labels"] = _column("int64")
    if "keypoints" in outputs:
        _, _, keypoint_count, _ = outputs["keypoints"]["shape"]
        outputs["keypoints_scores"] = _column(outputs["keypoints"]["dtype"], keypoint_count)
    added: dict[str, Port] = {
        "names": _column("string"),
        "image_size": {"dtype": "int32", "shape": ["batch", 2]},
        "limit_reached": {"dtype": "bool", "shape": ["batch", 1]},
    }
    for name in added:
        if name in outputs:
            raise ValueError(f"--encoded adds an output {name!r}, which the model has too. Rename that branch's output")
    return outputs | added


def _column(dtype: str, *row_shape: str | int) -> Port:
    return {"dtype": dtype, "shape": ["batch", "detections", *row_shape]}


def _parameter(key: str, value: str) -> str:
    return f"parameters {{ key: {quote(key)} value {{ string_value: {quote(value)} }} }}"


def _tensor_config(name: str, port: Port, axis_sizes: dict[str | int, int], max_batch: int) -> str:
    """Returns the entry of one input or output."""
    # When Triton batches requests, it adds the batch axis itself.
    shape = port["shape"] if max_batch == NO_BATCHING else port["shape"][1:]
    dims = [axis_sizes.get(axis, _ANY_SIZE) if isinstance(axis, str) else axis for axis in shape]
    # Triton needs at least one dimension besides the batch. The output `count` has none, so it is declared as [1], and
    # `reshape` tells Triton its real shape.
    dims_text = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
    return f"{{ name: {quote(name)} data_type: {TRITON_TYPES[port['dtype']]} {dims_text} }}"


def quote(text: str) -> str:
    """Returns `text` as a string literal of protobuf's text format."""
    return f'"{CEscape(text.encode(), as_utf8=False)}"'
