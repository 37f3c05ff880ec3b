"""Wraps a detector's graph, so that it takes uint8 frames and answers in their pixels."""

import warnings

import onnx

from ..format.metadata import Metadata, Resize, Size, as_size
from .fallbacks.graph import FLOAT, INT32, Graph, Value

_LOST_PIXEL = "frames.lost_pixel"


def take_frames(graph: onnx.GraphProto, metadata: Metadata, batch: int | None, frame_size: Size | None) -> None:
    """Replaces the inputs `images` and `image_sizes` by `frames`, in place."""
    rule, multiple = metadata.resize, metadata.size_multiple
    assert rule is not None
    g = Graph("frames.")
    frames = Value(g, "frames")
    sides = g.Shape(frames, start=1, end=3)
    known = rule.size_for(*frame_size) if frame_size else as_size(rule.fixed_size)
    size = g.constant(known) if known else _resized_size(g, sides, rule)
    planes = g.Transpose(frames.to(FLOAT), perm=[0, 3, 1, 2])
    smoothing = {"antialias": 1} if rule.filter == "pillow" else {}
    resized = g.Resize(
        planes, None, None, g.vector(frames.size(0), metadata.channels, size), mode="linear", **smoothing
    )
    padding = (size + (multiple - 1)) // multiple * multiple - size
    _name(g.Pad(resized / 255.0, g.Concat([0] * 6, padding, axis=0)), "images")
    _name(g.full([frames.size(0), 2], size.to(INT32)), "image_sizes")

    # From here on the nodes follow the detector's own.
    first = len(g.nodes)
    ratios = (sides.to(FLOAT) / size.to(FLOAT)).take([1, 0])
    factors = {"boxes": g.Concat(ratios, ratios, axis=0), "keypoints": g.Concat(ratios, [1.0], axis=0)}
    for name in [output.name for output in graph.output if output.name in factors]:
        for names in (side for node in graph.node for side in (node.input, node.output)):
            names[:] = [f"{name}.resized" if other == name else other for other in names]
        _name(Value(g, f"{name}.resized") * factors[name], name)

    shape = [batch or "batch", *(frame_size or ("frame_height", "frame_width")), metadata.channels]
    inputs = [onnx.helper.make_tensor_value_info("frames", onnx.TensorProto.UINT8, shape), *graph.input[2:]]
    nodes = [*g.nodes[:first], *graph.node, *g.nodes[first:]]
    graph.value_info.extend(graph.input[:2])
    del graph.input[:], graph.node[:]
    graph.input.extend(inputs)
    graph.node.extend(nodes)


def _name(value: Value, name: str) -> None:
    """Names the result of the latest node."""
    value.graph.nodes[-1].output[0] = name


def _resized_size(g: Graph, sides: Value, rule: Resize) -> Value:
    """`Resize.size_for`, for a height and width that only the running graph knows.

    That works in doubles, where a product that should be whole can fall short and so lose a pixel. TensorRT has no
    doubles, and fp32 would lose other pixels. So this works in integers, and then takes off the pixel where the product
    falls short by as little as only a double can.
    """
    height, width, double = sides.narrow(0, 1), sides.narrow(1, 2), onnx.TensorProto.DOUBLE
    shorter, longer = g.Min(height, width), g.Max(height, width)
    half = int(rule.rounding != "down")
    exact = g.Min(
        (sides * (2 * rule.min_size) + shorter * half) // (shorter * 2),
        (sides * (2 * rule.max_size) + longer * half) // (longer * 2),
    )
    least, most = (g.constant([limit]).to(double) for limit in (rule.min_size, rule.max_size))
    scale, within = least / shorter.to(double), longer * rule.min_size < shorter * rule.max_size
    if rule.rounding == "detectron2":
        first = g.Where(sides > shorter, sides.to(double) * scale, least)
        scaled = g.Where(within, first, first * (most / (longer.to(double) * scale)))
    else:
        scaled = sides.to(double) * g.Where(within, scale, most / longer.to(double))
    shortfall = (exact.to(double) - (scaled + g.constant([half / 2]).to(double))).to(FLOAT)
    size = g.Where((shortfall > 0.0) & (shortfall < 1e-9), exact - 1, exact)
    g.nodes[-1].name = _LOST_PIXEL
    return g.Min(g.Max(size, 1), rule.max_size)  # the upper bound changes nothing, but TensorRT plans memory by it


def suit_tensorrt(graph: onnx.GraphProto) -> None:
    """Drops antialiasing, which TensorRT lacks, and the step of `_resized_size` that does nothing there."""
    for node in graph.node:
        if node.name == _LOST_PIXEL:  # support for float shapes is patchy
            node.op_type = "Identity"
            del node.input[:2]
        for attribute in node.attribute:
            if attribute.name == "antialias" and attribute.i and node.output[0].startswith("frames."):
                attribute.i = 0
                warnings.warn(
                    "TensorRT cannot antialias, so this engine shrinks large frames more coarsely than detectron2 "
                    "does. For the same detections, export without --input frames",
                    stacklevel=3,
                )
