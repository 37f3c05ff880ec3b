"""Keypoints in standard ONNX: a loop that resizes each box's heatmaps to the box, and finds their peaks."""

from .boxes import box_sizes
from .graph import FLOAT, INT64, Graph, Value

_MAX_ZOOM = 32  # the most that a heatmap is enlarged, as in the kernel


def keypoints(g: Graph, heatmaps: Value, boxes: Value, *, softmax_score: int) -> list[Value]:
    num_boxes = heatmaps.size(0)
    num_keypoints = heatmaps.size(1)
    # Sizes here are a width and a height.
    box_size = box_sizes(boxes)
    valid = box_size.is_finite().all(1).unsqueeze(1)
    box_size = g.Where(valid, g.Max(box_size, 1.0), 1.0)
    max_size = (g.vector(heatmaps.size(3), heatmaps.size(2)) * _MAX_ZOOM).to(FLOAT)
    resized_size = g.Min(g.Ceil(box_size), max_size)

    def find_peaks(step: Graph, box_index: Value) -> list[Value]:
        height_and_width = step.Gather(resized_size, box_index).to(INT64).take([1, 0])
        maps = step.Gather(heatmaps, box_index).unsqueeze(0)
        # -0.75 is the coefficient of torch's bicubic interpolation.
        resized = step.Resize(maps, None, None, height_and_width, axes=[2, 3], mode="cubic", cubic_coeff_a=-0.75)
        flat = step.Flatten(resized, axis=2)
        return [step.ReduceMax(flat, [1], keepdims=0), step.ArgMax(flat, axis=1, keepdims=0)]

    scores, index = g.loop(num_boxes, find_peaks, [FLOAT, INT64])
    scores = scores.reshape(num_boxes, num_keypoints, 1)
    index = index.reshape(num_boxes, num_keypoints, 1)
    width = resized_size[..., 0:1].to(INT64).unsqueeze(1)
    cell = g.Concat(index % width, index // width, axis=2).to(FLOAT)
    position = (cell + 0.5) * (box_size / resized_size).unsqueeze(1) + boxes[..., 0:2].unsqueeze(1)
    if softmax_score:  # exp(peak) / sum(exp(logits)), in a form that does not overflow
        scores = g.Reciprocal(g.ReduceSum(g.Exp(heatmaps - scores.unsqueeze(3)), [2, 3], keepdims=0)).unsqueeze(2)
    return [g.Where(valid.unsqueeze(2), g.Concat(position, scores, axis=2), 0.0)]
