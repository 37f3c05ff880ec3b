"""The real rows of padded boxes, in standard ONNX."""

from .graph import INT32, INT64, Graph, Value


def valid_rows(g: Graph, padded: Value, count: Value) -> list[Value]:
    batch_size = padded.size(0)
    slots_per_image = padded.size(1)
    num_slots = batch_size * slots_per_image
    is_real = (g.arange(slots_per_image) < count.to(INT64).unsqueeze(1)).reshape(num_slots)

    # The result is never empty. If no slot is real, it is one extra slot of zeros, which is reported as slot 0.
    none_is_real = g.Equal(g.nonzero(is_real).size(0), 0)
    slot = g.nonzero(g.Concat(is_real, none_is_real, axis=0))
    boxes = g.Concat(padded.reshape(num_slots, 4), [[0.0, 0.0, 0.0, 0.0]], axis=0).take(slot)
    slot = g.Where(none_is_real, 0, slot)

    image_index = slot // g.Max(slots_per_image, 1)
    row_of_slot = g.Where(is_real, g.CumSum(is_real.to(INT64), 0, exclusive=1), 0).reshape(batch_size, slots_per_image)
    return [boxes, image_index.to(INT32), slot.to(INT32), row_of_slot.to(INT32)]
