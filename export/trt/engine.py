"""Builds a TensorRT engine from an exported ONNX file."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from roihead._files import PathLike, atomic_write
from roihead.inference.tensorrt.loading import load_tensorrt, logger
from roihead.structures.limits import check_input_size
from roihead.structures.metadata import Builder, Metadata, Resize, Size, read_onnx, sidecar_path
from roihead.upgrades import adapt_frames_for_tensorrt

from ..graph.fallbacks import strip_fallbacks
from .progress import monitor
from .signed import use_signed

# A bare head does not know its images, so its default profile is that of torchvision's detectors.
_HEAD_RESIZE = Resize(800, 1333, None)
# For the height and the width of frames: up to full HD either way round, tuned for landscape.
_FRAME_SIZES = ((32, 1080, 1920), (32, 1920, 1920))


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
        opt_batch, max_batch: the batch size to tune for, and the largest.
        min_size, opt_size, max_size: heights and widths of the padded batch. By default they cover every image
            that the model's resize rule can give, and tune for a landscape one of full size. For a file that takes
            frames they are the frames' own, up to 1920. A size or batch that the file fixes stays as it is.
        max_proposals: for a bare head, the most per image.
        timing_cache: a file that keeps TensorRT's timings of its kernels, so that a later build skips them.
    """
    cache = None if timing_cache is None else Path(timing_cache)
    if cache and cache.resolve() in (
        Path(path).resolve() for path in (onnx_path, engine_path, sidecar_path(engine_path))
    ):
        raise ValueError(f"the timing cache needs a file of its own, not {cache}")
    with atomic_write(sidecar_path(engine_path)) as sidecar, atomic_write(engine_path) as draft:
        model, metadata = read_onnx(onnx_path)
        if not 1 <= opt_batch <= max_batch or max_proposals < 1:
            raise ValueError("need 1 <= opt_batch <= max_batch, and max_proposals of 1 or more")
        axes = _size_ranges(metadata, min_size, opt_size, max_size)
        axes |= {"batch": (1, opt_batch, max_batch), "proposals": (1, max_proposals, max_proposals)}
        strip_fallbacks(model)
        adapt_frames_for_tensorrt(model.graph)
        if metadata.precision == "int8":
            use_signed(model.graph)

        if arch is not None and runtime == "tensorrt":
            raise ValueError("only TensorRT-RTX builds for a given architecture. TensorRT builds for the GPU at hand")
        trt = load_tensorrt(runtime if arch is None else "tensorrt_rtx", plugins)
        draft.write_bytes(_build(trt, model, axes, arch, cache))
        builder: Builder = {"name": trt.__name__, "version": trt.__version__}
        used = {size.dim_param for value in model.graph.input for size in value.type.tensor_type.shape.dim}
        profile = {name: list(sizes) for name, sizes in axes.items() if name in used}
        sidecar.write_text(dataclasses.replace(metadata, builder=builder, profile=profile).to_json(), encoding="utf-8")


def _size_ranges(
    metadata: Metadata, least: Size | None, best: Size | None, most: Size | None
) -> dict[str, tuple[int, ...]]:
    """The least, best and greatest size of each spatial axis, by its name in the file."""
    rule, multiple = metadata.resize or _HEAD_RESIZE, metadata.size_multiple
    names = "height", "width"
    usual = [(multiple, side, rule.max_size) for side in (rule.min_size or rule.max_size, rule.max_size)]
    if metadata.signature and "frames" in metadata.signature["inputs"]:
        names, usual, multiple = ("frame_height", "frame_width"), list(_FRAME_SIZES), 1
    elif rule.fixed_size:
        usual = [(side, side, side) for side in rule.fixed_size]
    ranges: dict[str, tuple[int, ...]] = {}
    for axis, name in enumerate(names):
        low, middle, high = usual[axis]
        # A default gives way to the sizes that were asked for.
        asked = [size[axis] for size in (least, best, most) if size]
        low = least[axis] if least else min([low, *asked])
        high = most[axis] if most else max([high, *asked])
        middle = best[axis] if best else min(max(middle, low), high)
        if not 1 <= low <= middle <= high:
            raise ValueError(f"need 1 <= min <= opt <= max for the {name}, but got {low}, {middle} and {high}")
        ranges[name] = tuple(math.ceil(size / multiple) * multiple for size in (low, middle, high))
        for level, stride in enumerate(metadata.strides or []):
            ranges[f"{name}_{level}"] = tuple(math.ceil(size / stride) for size in ranges[name])
    return ranges


def _build(
    trt: Any, model: onnx.ModelProto, axes: dict[str, tuple[int, ...]], arch: int | None, cache: Path | None
) -> bytes:
    log = logger(trt)
    try:
        builder = trt.Builder(log)
    except TypeError as error:  # how the bindings report a null builder
        raise log.failure("TensorRT cannot start. It needs a GPU; TensorRT-RTX with --arch does not") from error
    config = builder.create_builder_config()
    if arch is not None:
        known = sorted(int(name[2:]) for name in dir(trt.ComputeCapability) if name.startswith("SM"))
        if arch not in known:
            raise ValueError(f"TensorRT-RTX builds for the architectures {known}, not for {arch}")
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{arch}"), 0)

    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse(model.SerializeToString()):
        log.errors[:0] = [parser.get_error(index).desc() for index in range(parser.num_errors)]
        raise log.failure("TensorRT cannot parse the model")
    profile = builder.create_optimization_profile()
    for value in model.graph.input:
        dimensions = value.type.tensor_type.shape.dim
        if not all(size.dim_value or size.dim_param in axes for size in dimensions):
            raise ValueError(f"the input {value.name} has an axis that roihead did not write. Export the model again")
        if any(size.dim_param for size in dimensions):
            ranges = [axes[size.dim_param] if size.dim_param else (size.dim_value,) * 3 for size in dimensions]
            check_input_size([most for _, _, most in ranges], "Give a smaller --max-batch or --max-size")
            profile.set_shape(value.name, *zip(*ranges, strict=True))
    if config.add_optimization_profile(profile) < 0:
        raise log.failure("TensorRT refused the optimisation profile")
    with _timings(trt, config, cache), monitor(trt) as progress:
        config.progress_monitor = progress
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise log.failure("TensorRT cannot build the engine")
    return bytes(plan)


@contextlib.contextmanager
def _timings(trt: Any, config: Any, path: Path | None) -> Iterator[None]:
    """Starts a build from the timing cache at `path`, and stores it again if the build succeeds."""
    stored = path.read_bytes() if path and path.exists() else b""
    cache = config.create_timing_cache(b"")
    if path is None or stored[:4] not in (b"", bytes(cache.serialize())[:4]):
        if path:  # it may be any file of the user's
            warnings.warn(f"{path} is no timing cache, so it stays as it is and the build uses none", stacklevel=5)
        yield
        return
    earlier = config.create_timing_cache(stored)
    if earlier is not None and config.set_timing_cache(earlier, False):
        cache = earlier
    else:  # another GPU's or version's
        config.set_timing_cache(cache, False)
        logger(trt).errors.clear()
    with atomic_write(path) as draft:
        yield
        draft.write_bytes(cache.serialize())
