"""Detections in standard ONNX. NonMaxSuppression sees each class of each image as a separate batch entry."""

from dataclasses import dataclass
from typing import Any

from .boxes import TopCandidates, decode_boxes, nms_mask
from .graph import INT32, INT64, Graph, Value


@dataclass
class Candidates:
    """Every pair of a proposal and a class. There are N of them in each image, ordered by proposal."""

    references: Value  # [B, N, box width]: the proposal of each candidate
    deltas: Value  # [B, N, box width]
    scores: Value  # [B, N]
    valid: Value  # [B, N] bool: a real proposal, a foreground class, and a score above the threshold
    proposal_index: Value  # [N]
    labels: Value  # [N]
    num_classes: Value


def detections(
    g: Graph,
    proposals: Value,
    proposal_count: Value,
    image_sizes: Value,
    logits: Value,
    deltas: Value,
    score_threshold: Value,
    iou_threshold: Value,
    *,
    max_detections: int,
    background_last: int,
    across_classes: int,
    **coder_attributes: Any,
) -> list[Value]:
    candidates = list_candidates(
        g, proposals, proposal_count, logits, deltas, score_threshold, background_last, box_width=4, softmax=True
    )
    boxes, valid = decode_boxes(g, candidates.references, candidates.deltas, image_sizes, **coder_attributes)
    valid &= candidates.valid
    if across_classes:
        keep = nms_mask(g, boxes, candidates.scores, valid, iou_threshold, max_detections)
    else:
        keep = _nms_mask_per_class(g, candidates, boxes, valid, iou_threshold, max_detections)
    return top_detections(g, candidates, boxes, keep, max_detections)


def list_candidates(
    g: Graph,
    proposals: Value,
    proposal_count: Value,
    class_scores: Value,
    deltas: Value,
    score_threshold: Value,
    background_last: int,
    *,
    box_width: int,
    softmax: bool,
) -> Candidates:
    """Pairs each proposal with each class. With `softmax`, the `class_scores` are logits."""
    # One more proposal, which is never valid, spares every step below the case of no proposals.
    one_more_row = [0, 0, 0, 0, 1, 0]  # the padding before each of the three axes, then the padding after each
    proposals = g.Pad(proposals, one_more_row)
    class_scores = g.Pad(class_scores, one_more_row)
    deltas = g.Pad(deltas, one_more_row)

    batch_size = class_scores.size(0)
    num_proposals = class_scores.size(1)
    num_classes = class_scores.size(2)
    num_candidates = num_proposals * num_classes
    proposal_index = g.arange(num_candidates) // num_classes
    labels = g.arange(num_candidates) % num_classes
    if softmax:
        class_scores = g.Softmax(class_scores)
    scores = class_scores.reshape(batch_size, num_candidates)

    # A proposal has deltas for each class, or one set for them all.
    boxes_per_proposal = deltas.size(2) // box_width
    delta_index = proposal_index * boxes_per_proposal + g.Min(labels, boxes_per_proposal - 1)
    deltas = deltas.reshape(batch_size, num_proposals * boxes_per_proposal, box_width).take(delta_index, axis=1)

    is_real = proposal_index < g.Min(proposal_count.to(INT64), num_proposals - 1).unsqueeze(1)
    is_foreground = (labels < num_classes - 1) if background_last else (labels > 0)
    valid = is_real & (scores > score_threshold) & is_foreground
    references = proposals.take(proposal_index, axis=1)
    return Candidates(references, deltas, scores, valid, proposal_index, labels, num_classes)


def top_detections(g: Graph, candidates: Candidates, boxes: Value, keep: Value, max_detections: int) -> list[Value]:
    """Returns the op's outputs, for the best of the candidates that `keep` marks."""
    top = TopCandidates(g, candidates.scores, keep, max_detections)
    index = g.Where(top.valid, top.index, 0)
    labels = (index % candidates.num_classes).to(INT32)
    proposal_index = (index // candidates.num_classes).to(INT32)
    return [top.take_boxes(boxes), top.take_scores(candidates.scores), labels, proposal_index, top.count]


def _nms_mask_per_class(
    g: Graph, candidates: Candidates, boxes: Value, valid: Value, iou_threshold: Value, limit: int
) -> Value:
    """Returns [B, N] bool: which candidates survive NMS among those of their class."""
    batch_size = candidates.scores.size(0)
    num_candidates = candidates.scores.size(1)
    num_classes = candidates.num_classes
    num_proposals = num_candidates // num_classes
    num_groups = batch_size * num_classes

    # The candidates are ordered by proposal. `by_class` reorders them by class, and `by_proposal` restores the order.
    by_class = g.Transpose(g.arange(num_candidates).reshape(num_proposals, num_classes))
    boxes = boxes.take(by_class, axis=1).reshape(num_groups, num_proposals, 4)
    scores = candidates.scores.take(by_class, axis=1).reshape(num_groups, num_proposals)
    valid = valid.take(by_class, axis=1).reshape(num_groups, num_proposals)
    keep = nms_mask(g, boxes, scores, valid, iou_threshold, limit)

    by_proposal = candidates.labels * num_proposals + candidates.proposal_index
    return keep.reshape(batch_size, num_candidates).take(by_proposal, axis=1)
