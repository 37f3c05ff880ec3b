"""Mask pasting in standard ONNX. Bilinear interpolation is separable, so it is two matrix products."""

from .graph import FLOAT, Graph, Value


def _weights(g: Graph, start: Value, end: Value, cells: Value, pixels: Value, aligned: int) -> Value:
    """[K, pixels, cells], for boxes from `start` to `end` [K, 1]. csrc/kernels/paste_masks has the geometry."""
    inner, pixel = cells.to(FLOAT), g.arange(pixels).to(FLOAT)
    centre, half = (end + start) * 0.5, (end - start) * 0.5 * ((inner + 2.0) / inner)
    low, high = (g.Sign(edge) * g.Floor(g.Abs(edge)) for edge in (centre - half, centre + half))
    scale = inner / (end - start) if aligned else (inner + 2.0) / (high - low + 1.0)
    at = (pixel - start + 0.5) * scale + 0.5 if aligned else (pixel - low + 0.5) * scale - 0.5
    reached = (high - low).is_finite() & scale.is_finite() & (scale > 0.0) & (pixel >= low) & (pixel <= high)
    distance = g.Abs(g.Where(reached, at, 0.0).unsqueeze(2) - (g.arange(cells) + 1).to(FLOAT))
    return g.Relu(g.Sub(1.0, distance))


def paste_masks(g: Graph, masks: Value, boxes: Value, canvas: Value, *, aligned: int) -> list[Value]:
    rows = _weights(g, boxes.narrow(1, 2), boxes.narrow(3, 4), masks.size(1), canvas.size(1), aligned)
    columns = _weights(g, boxes.narrow(0, 1), boxes.narrow(2, 3), masks.size(2), canvas.size(2), aligned)
    return [g.MatMul(rows, g.MatMul(masks, g.Transpose(columns, perm=[0, 2, 1])))]


def paste_binary_masks(
    g: Graph, masks: Value, boxes: Value, canvas: Value, *, aligned: int, threshold: float
) -> list[Value]:
    return [paste_masks(g, masks, boxes, canvas, aligned=aligned)[0] >= threshold]
