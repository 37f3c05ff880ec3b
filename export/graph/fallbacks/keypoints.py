"""Keypoints in standard ONNX: a loop that resizes each box's heatmaps."""

from .graph import FLOAT, INT64, Graph, Value

_MAX_ZOOM = 32


def keypoints(g: Graph, heatmaps: Value, boxes: Value, *, softmax_score: int) -> list[Value]:
    count, kinds = heatmaps.size(0), heatmaps.size(1)
    sides = boxes.narrow(2, 4) - boxes.narrow(0, 2)
    usable = sides.is_finite().all().unsqueeze(1)
    extent = g.Where(usable, g.Max(sides, 1.0), 1.0)
    pixels = g.Min(g.Ceil(extent), (g.vector(heatmaps.size(3), heatmaps.size(2)) * _MAX_ZOOM).to(FLOAT))

    def find_peaks(step: Graph, row: Value) -> list[Value]:
        size = step.Gather(pixels, row).to(INT64).take([1, 0])
        resized = step.Resize(
            step.Gather(heatmaps, row).unsqueeze(0), None, None, size, axes=[2, 3], mode="cubic", cubic_coeff_a=-0.75
        )
        flat = step.Flatten(resized, axis=2)
        return [step.ReduceMax(flat, [1], keepdims=0), step.ArgMax(flat, axis=1, keepdims=0)]

    peak, index = (value.reshape(count, kinds, 1) for value in g.loop(count, find_peaks, [FLOAT, INT64]))
    width = pixels.narrow(0, 1).to(INT64).unsqueeze(1)
    cell = g.Concat(index % width, index // width, axis=2).to(FLOAT)
    position = (cell + 0.5) * (extent / pixels).unsqueeze(1) + boxes.narrow(0, 2).unsqueeze(1)
    if softmax_score:
        peak = g.Reciprocal(g.ReduceSum(g.Exp(heatmaps - peak.unsqueeze(3)), [2, 3], keepdims=0)).unsqueeze(2)
    return [g.Where(usable.unsqueeze(2), g.Concat(position, peak, axis=2), 0.0)]
