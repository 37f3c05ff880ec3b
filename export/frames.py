"""Wraps a detector's graph, so that it takes uint8 frames and answers in their pixels."""

import onnx

from .fallbacks.graph import FLOAT, INT32, Graph, Value
from .metadata import Metadata, Resize, Size, as_size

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
    resized = g.Resize(planes, None, None, g.vector(frames.size(0), metadata.channels, size), mode="linear")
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
    exact = g.Min(sides * rule.min_size // shorter, sides * rule.max_size // longer)
    scales = (
        g.constant([limit]).to(double) / side.to(double)
        for limit, side in ((rule.min_size, shorter), (rule.max_size, longer))
    )
    scale = g.Where(longer * rule.min_size < shorter * rule.max_size, *scales)
    shortfall = (exact.to(double) - sides.to(double) * scale).to(FLOAT)
    size = g.Where((shortfall > 0.0) & (shortfall < 1e-9), exact - 1, exact)
    g.nodes[-1].name = _LOST_PIXEL
    return g.Min(g.Max(size, 1), rule.max_size)  # the upper bound changes nothing, but TensorRT plans memory by it


def keep_sizes_whole(graph: onnx.GraphProto) -> None:
    """Drops the step of `_resized_size` that does nothing in TensorRT, whose support for float shapes is patchy."""
    for node in graph.node:
        if node.name == _LOST_PIXEL:
            node.op_type = "Identity"
            del node.input[:2]
