"""An engine's optimisation profile: the sizes that each dynamic axis of its inputs may have."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import onnx

from roihead.structures.limits import check_input_size
from roihead.structures.metadata import Metadata, Resize, Size


class AxisRange(NamedTuple):
    """The smallest size of an axis, the size to tune for, and the largest."""

    min: int
    opt: int
    max: int


@dataclass(frozen=True)
class ProfileOptions:
    """The arguments of `build_engine` that shape the profile."""

    opt_batch: int = 1
    max_batch: int = 4
    min_size: Size | None = None
    opt_size: Size | None = None
    max_size: Size | None = None
    max_proposals: int = 1000

    def __post_init__(self) -> None:
        if not 1 <= self.opt_batch <= self.max_batch or self.max_proposals < 1:
            raise ValueError("need 1 <= opt_batch <= max_batch, and max_proposals of 1 or more")


# A RoIHead that was exported without a backbone has no resize rule, so the default of torchvision's detectors is used.
_HEAD_RESIZE = Resize(min_size=800, max_size=1333, fixed_size=None)
# By default a frame may be up to full HD, in landscape or portrait, and the engine is tuned for landscape.
_FRAME_RANGES = {"frame_height": AxisRange(32, 1080, 1920), "frame_width": AxisRange(32, 1920, 1920)}


def axis_ranges(metadata: Metadata, options: ProfileOptions) -> dict[str, AxisRange]:
    """Returns the range of every dynamic axis that an exported file may have, by its name in the file."""
    if metadata.signature and "frames" in metadata.signature["inputs"]:
        defaults = _FRAME_RANGES
        multiple = 1
    else:
        defaults = _default_image_ranges(metadata)
        multiple = metadata.size_multiple

    ranges = {}
    for axis, (name, default) in enumerate(defaults.items()):
        requested = _apply_options(default, options, axis)
        if not 1 <= requested.min <= requested.opt <= requested.max:
            raise ValueError(
                f"need 1 <= min <= opt <= max for the {name}, "
                f"but got {requested.min}, {requested.opt} and {requested.max}"
            )
        ranges[name] = AxisRange._make(math.ceil(size / multiple) * multiple for size in requested)
        for level, stride in enumerate(metadata.strides or []):  # a bare head's feature maps
            ranges[f"{name}_{level}"] = AxisRange._make(math.ceil(size / stride) for size in ranges[name])
    ranges["batch"] = AxisRange(1, options.opt_batch, options.max_batch)
    ranges["proposals"] = AxisRange(1, options.max_proposals, options.max_proposals)
    return ranges


def input_ranges(graph: onnx.GraphProto, ranges: dict[str, AxisRange]) -> dict[str, list[AxisRange]]:
    """Returns the range of each axis, for those inputs of `graph` that have a dynamic one."""
    dynamic_inputs = {}
    for value in graph.input:
        shape = value.type.tensor_type.shape.dim
        axes = []
        for axis in shape:
            if axis.dim_value:
                axes.append(AxisRange(axis.dim_value, axis.dim_value, axis.dim_value))
            elif axis.dim_param in ranges:
                axes.append(ranges[axis.dim_param])
            else:
                raise ValueError(
                    f"the input {value.name} has an axis that roihead did not write. Export the model again"
                )
        if any(axis.dim_param for axis in shape):
            check_input_size([axis.max for axis in axes], "Give a smaller --max-batch or --max-size")
            dynamic_inputs[value.name] = axes
    return dynamic_inputs


def _default_image_ranges(metadata: Metadata) -> dict[str, AxisRange]:
    """Returns ranges that cover every image that the resize rule can give, tuned for a landscape one of full size."""
    resize = metadata.resize or _HEAD_RESIZE
    if resize.fixed_size:
        height, width = resize.fixed_size
        return {"height": AxisRange(height, height, height), "width": AxisRange(width, width, width)}
    return {
        "height": AxisRange(metadata.size_multiple, resize.min_size or resize.max_size, resize.max_size),
        "width": AxisRange(metadata.size_multiple, resize.max_size, resize.max_size),
    }


def _apply_options(default: AxisRange, options: ProfileOptions, axis: int) -> AxisRange:
    """Returns the range of the height (`axis` 0) or the width (`axis` 1).

    A size in `options` replaces its default. The remaining defaults move as far as needed to keep min <= opt <= max.
    """
    requested = [size[axis] for size in (options.min_size, options.opt_size, options.max_size) if size]
    min_size = options.min_size[axis] if options.min_size else min([default.min, *requested])
    max_size = options.max_size[axis] if options.max_size else max([default.max, *requested])
    opt_size = options.opt_size[axis] if options.opt_size else min(max(default.opt, min_size), max_size)
    return AxisRange(min_size, opt_size, max_size)
