"""Wraps a detector's graph, so that it takes uint8 frames and answers in their pixels."""

import math

import onnx

from roihead._table import DOMAIN, op_table
from roihead.structures.metadata import Metadata, Size, as_size

from .fallbacks.graph import FLOAT, Graph, Value


def take_frames(graph: onnx.GraphProto, metadata: Metadata, batch: int | None, frame_size: Size | None) -> None:
    """Replaces the inputs `images` and `image_sizes` by `frames`, in place."""
    rule = metadata.resize
    assert rule is not None
    g = Graph("frames.")
    pixels = Value(g, "frames").to(FLOAT)  # TensorRT lets nothing else read uint8
    known = rule.size_for(*frame_size) if frame_size else as_size(rule.fixed_size)
    op = op_table()["resize_frames"]
    attributes = op.node_attributes(rule.op_attributes(known, metadata.size_multiple))
    outputs = ["images", "image_sizes", "frames.ratios"]
    g.nodes.append(onnx.helper.make_node(op.name, [pixels.name], outputs, domain=DOMAIN, **attributes))

    # From here on the nodes follow the detector's own.
    first = len(g.nodes)
    ratios = g.Pad(Value(g, "frames.ratios"), [0, 0, 0, 1], 1.0)
    for output in graph.output:
        if (kind := metadata.kinds.get(name := output.name)) not in ("boxes", "oriented", "points"):
            continue
        for names in (side for node in graph.node for side in (node.input, node.output)):
            names[:] = [f"{name}.resized" if other == name else other for other in names]
        if kind == "oriented":
            _name(_scaled(g, Value(g, f"{name}.resized"), ratios.unsqueeze(1)), name)
            continue
        _, *axes, last = output.type.tensor_type.shape.dim
        index = [1, 0, 1, 0] if kind == "boxes" else [1, 0] + [2] * (last.dim_value - 2)  # of the ratios y, x and 1
        _name(Value(g, f"{name}.resized") * ratios.take(index, 1).unsqueeze(*range(1, len(axes) + 1)), name)

    shape = [batch or "batch", *(frame_size or ("frame_height", "frame_width")), metadata.channels]
    inputs = [onnx.helper.make_tensor_value_info("frames", onnx.TensorProto.UINT8, shape), *graph.input[2:]]
    nodes = [*g.nodes[:first], *graph.node, *g.nodes[first:]]
    graph.value_info.extend(
        [*graph.input[:2], onnx.helper.make_tensor_value_info("frames.ratios", FLOAT, [shape[0], 2])]
    )
    del graph.input[:], graph.node[:]
    graph.input.extend(inputs)
    graph.node.extend(nodes)


def _scaled(g: Graph, boxes: Value, ratios: Value) -> Value:
    """As `scaled` in head/box/oriented.py."""
    y, x, angle = ratios.narrow(0, 1), ratios.narrow(1, 2), boxes.narrow(4, 5)
    cos, sin = g.Cos(angle * (math.pi / 180)), g.Sin(angle * (math.pi / 180))
    stretches = (g.Sqrt(a * a + b * b) for a, b in ((x * cos, y * sin), (x * sin, y * cos)))
    centre, sides = boxes.narrow(0, 2) * g.Concat(x, y, axis=2), boxes.narrow(2, 4) * g.Concat(*stretches, axis=2)
    turn = _arctan(g, (x - y) * sin * cos / (y * cos * cos + x * sin * sin))
    return g.Concat(centre, sides, angle + turn * (180 / math.pi), axis=2)


def _arctan(g: Graph, slope: Value) -> Value:
    """By Newton's method, since ONNX Runtime's CUDA provider has no Atan. Three steps are exact in fp32."""
    angle = slope / g.Sqrt(slope * slope + 1.0)
    for _ in range(3):
        cos, sin = g.Cos(angle), g.Sin(angle)
        angle = angle + (slope * cos - sin) / (cos + slope * sin)
    return angle


def _name(value: Value, name: str) -> None:
    """Names the result of the latest node."""
    value.graph.nodes[-1].output[0] = name
