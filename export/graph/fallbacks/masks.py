"""Mask pasting in standard ONNX. Bilinear interpolation is separable, so it is two matrix products.

csrc/kernels/paste_masks has the geometry.
"""

from .graph import FLOAT, Graph, Value


def paste_masks(g: Graph, masks: Value, boxes: Value, canvas: Value, *, aligned: int) -> list[Value]:
    x1, y1, x2, y2 = boxes.first_columns(4)
    y_weights = _interpolation_weights(g, y1, y2, masks.size(1), canvas.size(1), aligned)
    x_weights = _interpolation_weights(g, x1, x2, masks.size(2), canvas.size(2), aligned)
    return [g.MatMul(y_weights, g.MatMul(masks, g.Transpose(x_weights, perm=[0, 2, 1])))]


def paste_binary_masks(
    g: Graph, masks: Value, boxes: Value, canvas: Value, *, aligned: int, threshold: float
) -> list[Value]:
    [probabilities] = paste_masks(g, masks, boxes, canvas, aligned=aligned)
    return [probabilities >= threshold]


def _interpolation_weights(
    g: Graph, start: Value, end: Value, mask_size: Value, image_size: Value, aligned: int
) -> Value:
    """Returns the weights [K, image_size, mask_size] along one axis, for boxes from `start` to `end` [K, 1]."""
    cells = mask_size.to(FLOAT)
    pixel = g.arange(image_size).to(FLOAT)
    # The mask has a border of one empty cell, and the box grows to match.
    padded_cells = cells + 2.0
    centre = (end + start) * 0.5
    half_size = (end - start) * 0.5 * (padded_cells / cells)
    first_pixel = _truncate(g, centre - half_size)
    last_pixel = _truncate(g, centre + half_size)

    # Each pixel's position in the padded mask.
    if aligned:
        scale = cells / (end - start)
        position = (pixel - start + 0.5) * scale + 0.5
    else:
        scale = padded_cells / (last_pixel - first_pixel + 1.0)
        position = (pixel - first_pixel + 0.5) * scale - 0.5
    valid_box = (last_pixel - first_pixel).is_finite() & scale.is_finite() & (scale > 0.0)
    inside = valid_box & (pixel >= first_pixel) & (pixel <= last_pixel)
    # Position 0 is the border, so it gives every real cell a weight of zero.
    position = g.Where(inside, position, 0.0)
    # The real cells lie at positions 1, 2 and so on. A cell's weight falls linearly to 0 at a distance of one cell.
    distance = g.Abs(position.unsqueeze(2) - (g.arange(mask_size) + 1).to(FLOAT))
    return g.Relu(1.0 - distance)


def _truncate(g: Graph, value: Value) -> Value:
    """Rounds towards zero."""
    return g.Sign(value) * g.Floor(g.Abs(value))
