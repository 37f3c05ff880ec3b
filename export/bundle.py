"""`roihead bundle`: a model repository for Triton Inference Server."""

import contextlib
import dataclasses
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf.text_encoding import CEscape

from roihead import library_path
from roihead._files import atomic_write
from roihead.structures.metadata import ONNX_KEY, Metadata, Size, is_engine, read_onnx, read_sidecar

_TYPES = {
    name: name.replace("float", "fp").upper()
    for name in ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool")
}
_DEFAULT_BATCH = 8
_PLUGINS = "libroihead_tensorrt.so"


def bundle(model: Path, folder: Path, name: str, size: Size | None, max_batch: int | None) -> str:
    """Adds the model to the repository `folder`, whose other files stay. Returns what a client must send."""
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise ValueError(f"Triton takes the name {name!r} into URLs. Give one of letters, digits, - and _ with --name")
    engine = is_engine(model)
    metadata = read_sidecar(model) if engine else read_onnx(model)[1]
    if metadata.builder and metadata.builder["name"] != "tensorrt":
        raise ValueError(
            f"TensorRT-RTX built {model}, and Triton's TensorRT cannot load that. Bundle the ONNX file, or build the "
            "engine in Triton's container with `roihead engine --runtime tensorrt`"
        )
    if metadata.kind != "detector":
        raise ValueError(f"{model} holds a bare RoIHead, whose features have no one size. Bundle a whole detector")
    signature = metadata.signature or {"inputs": {}, "outputs": {}}
    inputs, outputs = signature["inputs"], signature["outputs"]
    pictures = "frames" if "frames" in inputs else "images"
    if pictures not in inputs or len(inputs[pictures]["shape"]) != 4:
        raise ValueError(f"{model} does not list a detector's inputs. Export or build it again")
    if others := [name for name, tensor in (inputs | outputs).items() if tensor["dtype"] not in _TYPES]:
        raise ValueError(f"Triton takes {', '.join(_TYPES)}, and {others[0]} of {model} has another type")
    library = Path(library_path("tensorrt" if engine else "onnxruntime"))
    axes = _size_axes(metadata, inputs[pictures]["shape"], pictures, size)
    batch = _batch_limit(metadata, inputs, max_batch)

    (folder / name / "1").mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as drafts:

        def draft(*path: str) -> Path:
            return drafts.enter_context(atomic_write(folder.joinpath(*path)))

        shutil.copyfile(model, draft(name, "1", "model.plan" if engine else "model.onnx"))
        shutil.copyfile(library, draft(library.name))
        config = _config(name, metadata, axes, batch, None if engine else library.name)
        draft(name, "config.pbtxt").write_text(config, encoding="ascii")
        script = draft("serve.sh")
        script.write_text(_serve_script(engine or (folder / _PLUGINS).exists()), encoding="ascii")
        script.chmod(0o755)
    shape = [axes.get(str(side), side) for side in inputs[pictures]["shape"]]
    batching = (
        f"Triton batches up to {batch}" if batch else "A fixed batch or threshold inputs rule out dynamic batching"
    )
    return f"Clients send {pictures} of shape [{', '.join(map(str, shape))}]. {batching}"


def _size_axes(metadata: Metadata, shape: list[Any], pictures: str, size: Size | None) -> dict[str, int]:
    """The one size of the input's named height and width. By default every resized image fits it."""
    sides, rule = shape[1:3] if pictures == "frames" else shape[2:], metadata.resize
    assert rule is not None
    if all(isinstance(side, int) for side in sides):
        if size and list(size) != sides:
            raise ValueError(f"the model takes only the size {sides[0]}x{sides[1]}. Leave out --size")
        return {}
    if pictures == "frames" and size is None:
        raise ValueError("requests of one batch share a size. Give the frames' with --size, such as 1080x1920")
    size = size or metadata.padded(rule.fixed_size or [rule.max_size] * 2)
    if pictures == "images" and metadata.padded(size) != size:
        raise ValueError(f"--size must be a multiple of {metadata.size_multiple} each way")
    axes = dict(zip(sides, size, strict=True))
    for axis, value in axes.items():
        least, _, most = (metadata.profile or {}).get(axis, (value,) * 3)
        if not least <= value <= most:
            raise ValueError(f"the engine takes a {axis} of {least} to {most}, not {value}. Give another --size")
    return axes


def _batch_limit(metadata: Metadata, inputs: Mapping[str, Any], asked: int | None) -> int:
    """Triton's max_batch_size. It is 0, for no batching, unless every input has the batch axis."""
    if any(tensor["shape"][:1] != ["batch"] for tensor in inputs.values()):
        if asked:
            raise ValueError("a fixed batch or threshold inputs rule out dynamic batching. Leave out --max-batch")
        return 0
    most = metadata.profile["batch"][2] if metadata.profile and "batch" in metadata.profile else None
    if asked and most and asked > most:
        raise ValueError(f"the engine takes batches of up to {most}. Build it again with --max-batch {asked}")
    return asked or most or _DEFAULT_BATCH


def _config(name: str, metadata: Metadata, axes: Mapping[str, int], batch: int, op_library: str | None) -> str:
    assert metadata.signature is not None
    platform = "onnxruntime_onnx" if op_library else "tensorrt_plan"
    lines = [f"name: {_quoted(name)}", f'platform: "{platform}"', f"max_batch_size: {batch}"]
    for side, tensors in (("input", metadata.signature["inputs"]), ("output", metadata.signature["outputs"])):
        for tensor_name, tensor in tensors.items():
            dims = [axes.get(size, -1) if isinstance(size, str) else size for size in tensor["shape"][bool(batch) :]]
            # Triton wants a dimension beside the batch, which `count` lacks.
            shape = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
            lines.append(f"{side} {{ name: {_quoted(tensor_name)} data_type: TYPE_{_TYPES[tensor['dtype']]} {shape} }}")
    if batch:
        lines.append("dynamic_batching { max_queue_delay_microseconds: 1000 }")
    if op_library:  # serve.sh puts its folder on the loader's path
        lines.append(f"model_operations {{ op_library_filename: {_quoted(op_library)} }}")
    resize = metadata.resize
    if resize and axes.keys() == {"height", "width"}:  # so that a client shrinks an image to fit
        resize = dataclasses.replace(resize, canvas=[axes["height"], axes["width"]])
    for_clients = dataclasses.replace(metadata, signature=None, resize=resize).to_json(indent=None)
    lines.append(f"parameters {{ key: {_quoted(ONNX_KEY)} value {{ string_value: {_quoted(for_clients)} }} }}")
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'


def _serve_script(plugins: bool) -> str:
    flag = f' --backend-config=tensorrt,plugins="$here/{_PLUGINS}"' * plugins
    return (
        "#!/bin/sh\n"
        "# Serves this repository where tritonserver is installed, as in NVIDIA's container. Flags pass through.\n"
        'here=$(dirname -- "$(readlink -f -- "$0")")\n'
        'export LD_LIBRARY_PATH="$here${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"\n'
        f'exec tritonserver --model-repository="$here"{flag} "$@"\n'
    )
