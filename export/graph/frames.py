"""Wraps a detector's graph, so that it takes uint8 frames and gives its results in their pixels.

A frame is a raw image [H, W, C] of any size, as a camera or a video decoder gives it. Nodes before the detector's graph
resize and pad the frames. Nodes after the graph scale the results back from the resized images to the frames.
"""

import math

import onnx
from onnx.helper import make_tensor_value_info

from roihead._table import DOMAIN, op_table
from roihead.structures.kinds import Kind, Masks, OrientedBoxes, Sizes, Values, kind_named
from roihead.structures.metadata import Metadata, Size, as_size

from .fallbacks.graph import FLOAT, Graph, Value

_RATIOS = "frames.ratios"  # [batch, 2]: frame height / resized height, and frame width / resized width
# Two pairs of (x, y) scales with which `_ratio_columns` probes `Kind.scale_factors`. x is the smaller in the first pair
# and the larger in the second, and only the first pair exceeds 1. So a factor such as max(x, y) or max(x, 1) gives
# different answers for the two pairs, and is not mistaken for plain x or y.
_SAMPLE_STRETCHES = ((2.0, 3.0), (0.75, 0.25))
_NEWTON_STEPS = 3  # enough for an arctangent that is exact in fp32


def take_frames(graph: onnx.GraphProto, metadata: Metadata, batch: int | None, frame_size: Size | None) -> None:
    """Replaces the inputs `images` and `image_sizes` with `frames`, and scales the outputs to match, in place.

    `batch` and `frame_size` fix the new input's batch size and its height and width. None leaves them dynamic.
    """
    g = Graph("frames.")
    _resize_frames(g, metadata, frame_size)
    num_leading_nodes = len(g.nodes)
    _scale_outputs(g, graph, metadata)
    # ONNX lists nodes in the order in which they run: first the resizing, then the detector, then the scaling.
    nodes = [*g.nodes[:num_leading_nodes], *graph.node, *g.nodes[num_leading_nodes:]]
    del graph.node[:]
    graph.node.extend(nodes)

    batch_axis = batch or "batch"
    height, width = frame_size or ("frame_height", "frame_width")
    frames = make_tensor_value_info("frames", onnx.TensorProto.UINT8, [batch_axis, height, width, metadata.channels])
    images, image_sizes, *other_inputs = graph.input
    graph.value_info.extend([images, image_sizes, make_tensor_value_info(_RATIOS, FLOAT, [batch_axis, 2])])
    del graph.input[:]
    graph.input.extend([frames, *other_inputs])


def _resize_frames(g: Graph, metadata: Metadata, frame_size: Size | None) -> None:
    """Writes the nodes that make `images`, `image_sizes` and the ratios from `frames`."""
    resize = metadata.resize
    assert resize is not None
    pixels = Value(g, "frames").to(FLOAT)  # TensorRT lets nothing but a Cast read uint8
    image_size = resize.size_for(*frame_size) if frame_size else as_size(resize.fixed_size)
    op = op_table()["resize_frames"]
    attributes = op.node_attributes(resize.op_attributes(image_size, metadata.size_multiple))
    outputs = ["images", "image_sizes", _RATIOS]
    g.nodes.append(onnx.helper.make_node(op.name, [pixels.name], outputs, domain=DOMAIN, **attributes))


def _scale_outputs(g: Graph, graph: onnx.GraphProto, metadata: Metadata) -> None:
    """Writes the nodes that scale each output of `graph` from the resized images to the frames.

    Each output has a kind (see structures/kinds.py), such as boxes or keypoints, whose method `scale` does this for
    arrays. Python code cannot be turned into nodes in general, so there are five cases:

    - The kind has the `scale` of `Values` or `Masks`, which changes nothing. The output stays as it is.
    - The kind has the default `Kind.scale`, and multiplies each number by the x ratio, the y ratio or 1. One Mul does
      the same.
    - The kind has the `scale` of `OrientedBoxes`, which `_scale_oriented_boxes` repeats in nodes.
    - The kind holds lengths or areas, which follow the product of the two ratios.
    - Any other kind is refused.
    """
    # A third column of ones serves the numbers that do not scale. The columns are then the y ratio, the x ratio and 1.
    one_more_column = [0, 0, 0, 1]  # ONNX's order: rows before, columns before, rows after, columns after
    fill_value = 1.0
    ratios = g.Pad(Value(g, _RATIOS), one_more_column, fill_value)
    for output in graph.output:
        kind_name = metadata.kinds.get(output.name, "values")
        kind = kind_named(kind_name)
        scale_method = type(kind).scale
        if scale_method in (Values.scale, Masks.scale):
            continue

        shape = output.type.tensor_type.shape.dim
        inner_axes = range(1, len(shape) - 1)  # those between the batch and the last
        unscaled = Value(g, f"{output.name}.resized")
        columns = _ratio_columns(kind, shape[-1].dim_value) if scale_method is Kind.scale else None
        if isinstance(kind, Sizes):
            growth = (ratios.take(0, axis=1) * ratios.take(1, axis=1)).unsqueeze(*range(1, len(shape)))
            scaled = unscaled * (growth if kind.power == 2 else g.Sqrt(growth))
        elif columns is not None:
            scaled = unscaled * ratios.take(columns, axis=1).unsqueeze(*inner_axes)
        elif scale_method is OrientedBoxes.scale:
            scaled = _scale_oriented_boxes(g, unscaled, ratios.unsqueeze(*inner_axes), last_axis=len(shape) - 1)
        else:
            raise ValueError(
                f"a file that takes frames cannot scale the output {output.name!r}, of the kind {kind_name!r}. "
                "It needs a kind that does not override `scale`, and whose `scale_factors` gives x, y or 1 for each "
                "number. Export the model for images"
            )
        # Splice the new nodes in. The detector's nodes now write `<name>.resized`, which the new nodes read, and the
        # last new node takes over the output's name.
        _rename(list(graph.node), output.name, unscaled.name)
        _rename(g.nodes, scaled.name, output.name)


def _ratio_columns(kind: Kind, width: int) -> list[int] | None:
    """Returns, for each of the `width` numbers on a kind's last axis, the column of the ratios that scales it.

    Column 0 is the y ratio, column 1 is the x ratio, and column 2 is the constant 1. The columns are found by calling
    the kind's `scale_factors` with sample scales. The result is None if any factor is not simply y, x or 1.
    """
    columns_by_sample = []
    for x, y in _SAMPLE_STRETCHES:
        ratios = [y, x, 1.0]
        factors = kind.scale_factors(width, x, y)
        if len(factors) != width or any(factor not in ratios for factor in factors):
            return None
        columns_by_sample.append([ratios.index(factor) for factor in factors])
    first, second = columns_by_sample
    return first if first == second else None


def _scale_oriented_boxes(g: Graph, boxes: Value, ratios: Value, last_axis: int) -> Value:
    """Stretches oriented boxes by the x and y ratios, as `OrientedBoxes.scale` does.

    The unit vector along a box's width is (cos, -sin), which the stretch turns into (x cos, -y sin). The length of the
    stretched vector scales the width. Likewise (sin, cos) becomes (x sin, y cos), whose length scales the height.

    The box rotates as far as its height's vector does. The tangent of the angle between two vectors is their cross
    product over their dot product, which here is (x - y) sin cos / (y cos^2 + x sin^2).
    """
    y, x = ratios.first_columns(2)
    angle = boxes[..., 4:5]
    radians = angle * (math.pi / 180)
    cos = g.Cos(radians)
    sin = g.Sin(radians)
    centre = boxes[..., 0:2] * g.Concat(x, y, axis=last_axis)
    size = boxes[..., 2:4] * g.Concat(_hypot(g, x * cos, y * sin), _hypot(g, x * sin, y * cos), axis=last_axis)
    rotation = _arctan(g, (x - y) * sin * cos / (y * cos * cos + x * sin * sin))
    return g.Concat(centre, size, angle + rotation * (180 / math.pi), axis=last_axis)


def _hypot(g: Graph, a: Value, b: Value) -> Value:
    return g.Sqrt(a * a + b * b)


def _arctan(g: Graph, slope: Value) -> Value:
    """Computes the arctangent by Newton's method, since ONNX Runtime's CUDA provider has no Atan.

    It solves f(angle) = sin(angle) - slope * cos(angle) = 0, and each step subtracts f / f'. The first guess is slope /
    sqrt(slope^2 + 1), which is the sine of the answer, and so is close to the answer for small angles.
    """
    angle = slope / g.Sqrt(slope * slope + 1.0)
    for _ in range(_NEWTON_STEPS):
        cos = g.Cos(angle)
        sin = g.Sin(angle)
        angle = angle + (slope * cos - sin) / (cos + slope * sin)
    return angle


def _rename(nodes: list[onnx.NodeProto], old_name: str, new_name: str) -> None:
    """Renames a value wherever `nodes` read or write it."""
    for node in nodes:
        node.input[:] = [new_name if name == old_name else name for name in node.input]
        node.output[:] = [new_name if name == old_name else name for name in node.output]
