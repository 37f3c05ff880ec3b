"""Builds a TensorRT engine from an exported ONNX file."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from roihead._files import PathLike, atomic_write, name_in_errors, refuse_to_replace
from roihead._hub import local_onnx
from roihead.inference.tensorrt.loading import load_tensorrt, logger
from roihead.structures.metadata import Builder, Size, read_onnx, sidecar_path

from .graph import adapt_for_tensorrt
from .profile import AxisRange, ProfileOptions, axis_ranges, input_ranges
from .progress import progress_monitor

_CACHE_MAGIC_LENGTH = 4  # every timing cache begins with the same signature, of this many bytes


def build_engine(
    onnx_path: PathLike,
    engine_path: PathLike,
    *,
    arch: int | None = None,
    runtime: str | None = None,
    plugins: str | None = None,
    opt_batch: int = 1,
    max_batch: int = 4,
    min_size: Size | None = None,
    opt_size: Size | None = None,
    max_size: Size | None = None,
    max_proposals: int = 1000,
    timing_cache: PathLike | None = None,
) -> None:
    """Writes a plain TensorRT plan, and its metadata as `<engine_path>.json`.

    Args:
        arch: the compute capability to build for, such as 89. It needs TensorRT-RTX, and no GPU.
            By default the engine is for this machine's GPU.
        runtime, plugins: as for `load_tensorrt`.
        opt_batch, max_batch: the batch size to tune for, and the largest batch size that the engine takes.
        min_size, opt_size, max_size: heights and widths of the padded batch. By default they cover every image
            that the model's resize rule can give, and tune for a landscape one of full size. For a file that takes
            frames they are the frames' sizes, up to 1920. A size or batch that the file fixes stays as it is.
        max_proposals: for a RoIHead exported without a backbone, the maximum number of proposals for each image.
        timing_cache: a file that keeps TensorRT's timings of its kernels, so that a later build need not time them.
    """
    options = ProfileOptions(opt_batch, max_batch, min_size, opt_size, max_size, max_proposals)
    if arch is not None:
        if runtime == "tensorrt":
            raise ValueError("only TensorRT-RTX builds for a given architecture. TensorRT builds for the GPU at hand")
        runtime = "tensorrt_rtx"
    onnx_path = local_onnx(onnx_path)
    refuse_to_replace(engine_path, onnx_path)
    _check_sidecar_is_ours(sidecar_path(engine_path))
    cache_path = None if timing_cache is None else Path(timing_cache)
    other_files = [Path(path).resolve() for path in (onnx_path, engine_path, sidecar_path(engine_path))]
    if cache_path and cache_path.resolve() in other_files:
        raise ValueError(f"the timing cache needs a file of its own, not {cache_path}")

    with atomic_write(sidecar_path(engine_path)) as sidecar_draft, atomic_write(engine_path) as engine_draft:
        model, metadata = read_onnx(onnx_path)
        ranges = axis_ranges(metadata, options)
        adapt_for_tensorrt(model, metadata)

        trt = load_tensorrt(runtime, plugins)
        engine_draft.write_bytes(_build_plan(trt, model, ranges, arch, cache_path))

        builder: Builder = {"name": trt.__name__, "version": trt.__version__}
        input_axes = {axis.dim_param for value in model.graph.input for axis in value.type.tensor_type.shape.dim}
        profile = {name: list(sizes) for name, sizes in ranges.items() if name in input_axes}
        metadata = dataclasses.replace(metadata, builder=builder, profile=profile)
        with name_in_errors(sidecar_path(engine_path)):
            sidecar_draft.write_text(metadata.to_json(), encoding="utf-8")


def _check_sidecar_is_ours(path: Path) -> None:
    """Raises if the engine's metadata would replace some other JSON file, which the user did not name."""
    if path.is_file() and b'"builder"' not in path.read_bytes():
        raise FileExistsError(
            f"{path} would be replaced, and it is not an engine's metadata. Give another name with -o"
        )


def _build_plan(
    trt: Any, model: onnx.ModelProto, ranges: dict[str, AxisRange], arch: int | None, cache_path: Path | None
) -> bytes:
    """Returns the serialised engine, which TensorRT calls a plan. `trt` is the module tensorrt or tensorrt_rtx."""
    log = logger(trt)
    try:
        builder = trt.Builder(log)
    except TypeError as error:  # how the bindings report a null builder
        raise log.failure("TensorRT cannot start. It needs a GPU; TensorRT-RTX with --arch does not") from error
    config = builder.create_builder_config()
    if arch is not None:
        _set_architecture(trt, config, arch)

    # A strongly typed network keeps the file's dtypes. The flag's value is the position of its bit.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse(model.SerializeToString()):
        parser_errors = [parser.get_error(index).desc() for index in range(parser.num_errors)]
        log.errors = parser_errors + log.errors
        raise log.failure("TensorRT cannot parse the model")

    profile = builder.create_optimization_profile()
    for name, axes in input_ranges(model.graph, ranges).items():
        min_shape, opt_shape, max_shape = zip(*axes, strict=True)
        profile.set_shape(name, min_shape, opt_shape, max_shape)
    if config.add_optimization_profile(profile) < 0:
        raise log.failure("TensorRT refused the optimisation profile")

    with _use_timing_cache(trt, config, cache_path), progress_monitor(trt) as monitor:
        config.progress_monitor = monitor
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise log.failure("TensorRT cannot build the engine")
    return bytes(plan)


def _set_architecture(trt: Any, config: Any, arch: int) -> None:
    supported = sorted(int(name.removeprefix("SM")) for name in dir(trt.ComputeCapability) if name.startswith("SM"))
    if arch not in supported:
        raise ValueError(f"TensorRT-RTX builds for the architectures {supported}, not for {arch}")
    config.num_compute_capabilities = 1
    list_position = 0  # TensorRT-RTX takes a list of architectures, which here has one entry
    config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{arch}"), list_position)


@contextlib.contextmanager
def _use_timing_cache(trt: Any, config: Any, path: Path | None) -> Iterator[None]:
    """Starts a build from the timing cache at `path`, if any, and stores the cache again if the build succeeds."""
    if path is None:
        yield
        return
    stored = path.read_bytes() if path.exists() else b""
    empty_cache = config.create_timing_cache(b"")
    magic = bytes(empty_cache.serialize())[:_CACHE_MAGIC_LENGTH]
    if stored and not stored.startswith(magic):  # the path may name some other file, which must not be overwritten
        # `stacklevel=5` skips this function, contextlib, `_build_plan` and `build_engine`, and points at their caller.
        warnings.warn(f"{path} is no timing cache, so it stays as it is and the build uses none", stacklevel=5)
        yield
        return

    cache = config.create_timing_cache(stored)
    ignore_mismatch = False
    if cache is None or not config.set_timing_cache(cache, ignore_mismatch):
        # The stored cache is from another GPU or TensorRT version. Start afresh, and forget the logged error.
        cache = empty_cache
        config.set_timing_cache(cache, ignore_mismatch)
        logger(trt).errors.clear()
    with atomic_write(path) as draft:
        yield
        draft.write_bytes(cache.serialize())
