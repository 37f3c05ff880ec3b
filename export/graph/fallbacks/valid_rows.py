"""The real rows of padded boxes, in standard ONNX."""

from .graph import INT32, INT64, Graph, Value


def valid_rows(g: Graph, padded: Value, count: Value) -> list[Value]:
    images, rows = padded.size(0), padded.size(1)
    slots = images * rows
    real = (g.arange(rows) < count.to(INT64).unsqueeze(1)).reshape(slots)
    # A last slot of zeros stands in when none is real.
    none_real = g.Equal(g.where_true(real).size(0), 0)
    slot = g.where_true(g.Concat(real, none_real, axis=0))
    boxes = g.Concat(padded.reshape(slots, 4), [[0.0] * 4], axis=0).take(slot)
    slot = g.Where(none_real, 0, slot)
    position = g.Where(real, g.CumSum(real.to(INT64), 0, exclusive=1), 0).reshape(images, rows)
    return [boxes, (slot // g.Max(rows, 1)).to(INT32), slot.to(INT32), position.to(INT32)]
