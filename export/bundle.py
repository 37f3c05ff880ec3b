"""Writes a model repository for Triton Inference Server, for `roihead bundle`.

`bundle_encoded` writes a model that takes encoded images, and `bundle` one that takes the file's own tensors.

A detector takes one of two inputs. `images` are floats [B, C, H, W] that the client has resized and padded. `frames`
are uint8 [B, H, W, C], which the model resizes itself. A model that was exported with --threshold-inputs also takes its
score threshold and its NMS threshold as inputs. The thresholds have no batch axis, so Triton cannot batch that model.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from roihead import library_path
from roihead._files import name_in_errors
from roihead._output_folder import OutputFolder
from roihead.inference.tiles import MIN_TILE_SIDE, overlap_in_pixels
from roihead.structures.bands import Bands
from roihead.structures.limits import MAX_SIDE
from roihead.structures.metadata import (
    ONNX_KEY,
    Metadata,
    Signature,
    Size,
    is_engine,
    read_onnx,
    read_sidecar,
    sidecar_path,
)

from .triton.config import NO_BATCHING, TRITON_TYPES, encoded_model_config, encoded_outputs, quote, tensor_model_config
from .triton.script import PLUGIN_LIBRARY, is_serve_script, serve_script
from .triton.settings import Settings

_DEFAULT_MAX_BATCH = 8
_PYTHON_SOURCE = Path(__file__).parent / "triton" / "model.py"

# The files that may lie at the top of a repository, next to the models' folders.
_SERVE_SCRIPT = "serve.sh"
_OP_LIBRARY = "libroihead_onnxruntime.so"
# The files of a model's folder. Triton keeps each version in a numbered folder, and ignores other folders there.
_CONFIG_FILE = "config.pbtxt"
_ONNX_FILE = "1/model.onnx"
_ENGINE_FILE = "1/model.plan"
_SIDECAR_FILE = sidecar_path(_ENGINE_FILE).as_posix()
_PYTHON_FILE = "1/model.py"


def bundle(
    model: Path,
    folder: Path,
    name: str,
    size: Size | None,
    max_batch: int | None,
    overwrite: bool = False,
    report: Callable[[str], None] = print,
) -> str:
    """Adds a model to a Triton model repository, and returns a sentence that says what clients must send.

    Args:
        model: an exported ONNX file, or a TensorRT engine.
        folder: the repository. The other models in it stay. Its serve.sh and roihead's library are replaced.
        name: the model's name in Triton.
        size: the height and width that every request must have. By default, a size that every resized image fits.
        max_batch: the largest batch that Triton may form. By default an engine's own limit, or else 8.
        overwrite: deletes an earlier model of this name, which is otherwise moved to a numbered folder.
        report: shows the message that names that folder.
    """
    _check_name(name)
    model_is_engine = is_engine(model)
    metadata, signature = _read_detector(model)
    # Only an engine has a builder, which is either TensorRT or TensorRT-RTX.
    if metadata.builder and metadata.builder["name"] != "tensorrt":
        raise ValueError(
            f"TensorRT-RTX built {model}, and Triton's TensorRT cannot load that. Bundle the ONNX file, or build the "
            "engine in Triton's container with `roihead engine --runtime tensorrt`"
        )
    library = Path(library_path("tensorrt" if model_is_engine else "onnxruntime"))
    image_input = _image_input(signature)
    image_shape = signature["inputs"][image_input]["shape"]
    axis_sizes = _fix_image_axes(metadata, image_input, image_shape, size)
    max_batch = _max_batch_size(metadata, signature, max_batch)

    op_library = None if model_is_engine else library.name
    config = tensor_model_config(name, metadata, axis_sizes, max_batch, op_library)
    model_files = {
        _ENGINE_FILE if model_is_engine else _ONNX_FILE: model.read_bytes(),
        _CONFIG_FILE: config.encode("ascii"),
    }
    _add_model(folder, name, model_files, {library.name: library.read_bytes()}, overwrite, report)

    client_shape = ", ".join(str(axis_sizes.get(axis, axis)) for axis in image_shape)
    if max_batch != NO_BATCHING:
        batching = f"Triton batches up to {max_batch}"
    else:
        batching = "The export's flags --batch and --threshold-inputs rule out dynamic batching"
    return f"Clients send {image_input} of shape [{client_shape}]. {batching}"


def bundle_encoded(
    model: Path,
    folder: Path,
    name: str,
    settings: Settings,
    max_batch: int | None,
    overwrite: bool = False,
    report: Callable[[str], None] = print,
) -> str:
    """Adds a model for Triton's Python backend, which takes an encoded image and returns final detections.

    The other arguments and the result are as in `bundle`. Any file can be batched, since its `Predictor` splits a batch
    that is too large for it.
    """
    _check_name(name)
    metadata, signature = _read_detector(model)
    if "proposals" in signature["inputs"]:
        raise ValueError(f"{model} has no RPN, so it needs proposals beside each image. Bundle it without --encoded")
    _check_settings(metadata, settings)
    max_batch = max_batch or _DEFAULT_MAX_BATCH

    model_file = _ENGINE_FILE if is_engine(model) else _ONNX_FILE
    settings = dataclasses.replace(settings, file=Path(model_file).name)
    config = encoded_model_config(name, metadata, max_batch, settings)
    model_files = {
        model_file: model.read_bytes(),
        _PYTHON_FILE: _PYTHON_SOURCE.read_bytes(),
        _CONFIG_FILE: config.encode("ascii"),
    }
    if is_engine(model):
        model_files[_SIDECAR_FILE] = sidecar_path(model).read_bytes()
    _add_model(folder, name, model_files, {}, overwrite, report)
    return (
        f"Clients send an encoded image of up to {settings.max_pixels:,} pixels, and get "
        f"{', '.join(encoded_outputs(metadata))}. Triton batches up to {max_batch}, and its Python needs roihead"
    )


def _add_model(
    folder: Path,
    name: str,
    model_files: Mapping[str, bytes],
    libraries: Mapping[str, bytes],
    overwrite: bool,
    report: Callable[[str], None],
) -> None:
    """Writes a model's files into its own folder, and the libraries and serve.sh at the top of the repository."""
    # One script serves the whole repository, so it also loads the plugins if an engine was bundled there earlier.
    script = serve_script(loads_plugins=PLUGIN_LIBRARY in libraries or (folder / PLUGIN_LIBRARY).exists())
    shared_files = {**libraries, _SERVE_SCRIPT: script.encode("ascii")}
    with (
        OutputFolder(folder, "bundle", earlier="keep") as repository,
        OutputFolder(folder / name, "bundle", "delete" if overwrite else "move", report) as model_folder,
    ):
        _adopt_unrecorded_files(repository, model_folder)
        repository.check(list(shared_files))
        model_folder.check(list(model_files))
        # No file is replaced until all the drafts are written.
        with repository.write_several() as shared_drafts, model_folder.write_several() as model_drafts:
            for file_name, contents in model_files.items():
                _write(model_drafts / file_name, contents)
            for file_name, contents in shared_files.items():
                _write(shared_drafts / file_name, contents)
            (shared_drafts / _SERVE_SCRIPT).chmod(0o755)


def _write(path: Path, contents: bytes) -> None:
    with name_in_errors(path):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(contents)


def _adopt_unrecorded_files(repository: OutputFolder, model_folder: OutputFolder) -> None:
    """Knows our files by their contents in a repository that has no record, such as one copied without hidden files."""
    script = repository.path / _SERVE_SCRIPT
    if not repository.files() and script.is_file() and is_serve_script(script.read_bytes()):
        repository.adopt([_SERVE_SCRIPT, PLUGIN_LIBRARY, _OP_LIBRARY])
    config = model_folder.path / _CONFIG_FILE
    if not model_folder.files() and config.is_file() and f"key: {quote(ONNX_KEY)}".encode() in config.read_bytes():
        model_folder.adopt([_CONFIG_FILE, _ONNX_FILE, _ENGINE_FILE, _SIDECAR_FILE, _PYTHON_FILE])


def _check_name(name: str) -> None:
    """Refuses a model name that cannot be both a part of a URL and a folder of the repository."""
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise ValueError(
            f"the name {name!r} cannot be part of Triton's URLs. With --name, give a name that has only ASCII letters, "
            "digits, '_', '-' and '.', and that does not start with '-' or '.'"
        )
    if name in (_SERVE_SCRIPT, PLUGIN_LIBRARY, _OP_LIBRARY):
        raise ValueError(f"the repository needs the name {name!r} for one of its own files. Give another with --name")


def _read_detector(model: Path) -> tuple[Metadata, Signature]:
    """Returns a model's metadata and its signature, and refuses a model that Triton cannot serve."""
    metadata = read_sidecar(model) if is_engine(model) else read_onnx(model)[1]
    signature = metadata.signature or {"inputs": {}, "outputs": {}}
    image_input = _image_input(signature)
    if metadata.kind != "detector":
        raise ValueError(f"{model} holds a bare RoIHead, whose features have no one size. Bundle a whole detector")
    inputs = signature["inputs"]
    if image_input not in inputs or len(inputs[image_input]["shape"]) != 4:
        raise ValueError(f"{model} does not list a detector's inputs. Export or build it again")
    for name, port in (inputs | signature["outputs"]).items():
        if port["dtype"] not in TRITON_TYPES:
            raise ValueError(f"Triton takes {', '.join(TRITON_TYPES)}, and {name} of {model} has another type")
    return metadata, signature


def _image_input(signature: Signature) -> str:
    return "frames" if "frames" in signature["inputs"] else "images"


def _check_settings(metadata: Metadata, settings: Settings) -> None:
    """Refuses settings with which the model would fail to load."""
    Bands(metadata.channels, settings.bands or metadata.bands, settings.value_range or metadata.value_range)
    tile = metadata.tile if settings.tile is None else settings.tile
    if tile:
        if not MIN_TILE_SIDE <= tile <= MAX_SIDE:
            raise ValueError(f"--tile needs a side of {MIN_TILE_SIDE} to {MAX_SIDE:,}, or 0 for no tiles")
        overlap_in_pixels(settings.overlap, tile)  # raises if it is too large


def _fix_image_axes(
    metadata: Metadata, image_input: str, shape: list[str | int], size: Size | None
) -> dict[str | int, int]:
    """Chooses one size for the input's dynamic height and width, since Triton batches only requests of equal shape.

    Without `size`, it chooses a size that every resized image fits into.

    Returns:
        The size of each of the two axes, by the axis's name. It is empty if the model already fixes both axes.
    """
    takes_frames = image_input == "frames"
    axes = shape[1:3] if takes_frames else shape[2:4]
    if all(isinstance(axis, int) for axis in axes):
        if size and list(size) != axes:
            raise ValueError(f"the model takes only the size {axes[0]}x{axes[1]}. Leave out --size")
        return {}

    if size is None:
        if takes_frames:
            raise ValueError("requests of one batch share a size. Give the frames' with --size, such as 1080x1920")
        resize = metadata.resize
        assert resize is not None
        size = metadata.padded(resize.fixed_size or (resize.max_size, resize.max_size))
    if not takes_frames and metadata.padded(size) != size:
        raise ValueError(f"--size must be a multiple of {metadata.size_multiple} each way")

    axis_sizes = dict(zip(axes, size, strict=True))
    for axis, (min_side, _, max_side) in (metadata.profile or {}).items():
        if axis in axis_sizes and not min_side <= axis_sizes[axis] <= max_side:
            raise ValueError(
                f"the engine takes a {axis} of {min_side} to {max_side}, not {axis_sizes[axis]}. Give another --size"
            )
    return axis_sizes


def _max_batch_size(metadata: Metadata, signature: Signature, requested: int | None) -> int:
    """Returns Triton's max_batch_size. It is `NO_BATCHING` unless every input has the batch axis."""
    if any(port["shape"][:1] != ["batch"] for port in signature["inputs"].values()):
        if requested:
            raise ValueError(
                "the export's flags --batch and --threshold-inputs rule out dynamic batching. Leave out --max-batch"
            )
        return NO_BATCHING
    if not metadata.profile or "batch" not in metadata.profile:
        return requested or _DEFAULT_MAX_BATCH
    _, _, engine_limit = metadata.profile["batch"]
    if requested and requested > engine_limit:
        raise ValueError(
            f"the engine takes batches of up to {engine_limit}. Build it again with --max-batch {requested}"
        )
    return requested or engine_limit
