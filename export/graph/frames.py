"""Wraps a detector's graph, so that it takes uint8 frames and gives its results in their pixels."""

import math

import onnx
from onnx.helper import make_tensor_value_info

from roihead._table import DOMAIN, op_table
from roihead.structures.kinds import Kind, Masks, OrientedBoxes, Values, kind_named
from roihead.structures.metadata import Metadata, Size, as_size

from .fallbacks.graph import FLOAT, Graph, Value

_RATIOS = "frames.ratios"  # [batch, 2]: a frame's height and width over those of its resized image
# The stretches in x and y at which a kind's factors are sampled. They differ in which is larger, and in exceeding 1.
_SAMPLE_STRETCHES = ((2.0, 3.0), (0.75, 0.25))
_NEWTON_STEPS = 3  # enough for an arctangent that is exact in fp32


def take_frames(graph: onnx.GraphProto, metadata: Metadata, batch: int | None, frame_size: Size | None) -> None:
    """Replaces the inputs `images` and `image_sizes` with `frames`, and scales the outputs to match, in place."""
    g = Graph("frames.")
    _resize_frames(g, metadata, frame_size)
    num_leading_nodes = len(g.nodes)
    _scale_outputs(g, graph, metadata)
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
    """Writes the nodes that do what `Kind.scale` does, for each output of `graph`."""
    ratios = g.Pad(Value(g, _RATIOS), [0, 0, 0, 1], 1.0)  # y, x and 1
    for output in graph.output:
        kind_name = metadata.kinds.get(output.name, "values")
        kind = kind_named(kind_name)
        # A kind's `scale` is code for arrays, so only the versions of it that are known here can become nodes.
        scale_method = type(kind).scale
        if scale_method in (Values.scale, Masks.scale):
            continue

        shape = output.type.tensor_type.shape.dim
        inner_axes = range(1, len(shape) - 1)  # those between the batch and the last
        unscaled = Value(g, f"{output.name}.resized")
        columns = _ratio_columns(kind, shape[-1].dim_value) if scale_method is Kind.scale else None
        if columns is not None:
            scaled = unscaled * ratios.take(columns, axis=1).unsqueeze(*inner_axes)
        elif scale_method is OrientedBoxes.scale:
            scaled = _scale_oriented_boxes(g, unscaled, ratios.unsqueeze(*inner_axes), last_axis=len(shape) - 1)
        else:
            raise ValueError(
                f"a file that takes frames cannot scale the output {output.name!r}, of the kind {kind_name!r}. "
                "It needs a kind that does not override `scale`, and whose `scale_factors` gives x, y or 1 for each "
                "number. Export the model for images"
            )
        _rename(list(graph.node), output.name, unscaled.name)
        _rename(g.nodes, scaled.name, output.name)


def _ratio_columns(kind: Kind, width: int) -> list[int] | None:
    """Returns, for each of a kind's `width` numbers, whether it scales with y (0), with x (1) or not at all (2).

    Returns None if the kind has any other factor.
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
    """Does what `OrientedBoxes.scale` does."""
    y, x = ratios.columns(2)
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
    """Computes the arctangent by Newton's method, since ONNX Runtime's CUDA provider has no Atan."""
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
