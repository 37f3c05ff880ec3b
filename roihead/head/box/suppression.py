"""From every proposal's boxes and scores to detections."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops import Detections, multiclass_nms


class Limits(NamedTuple):
    """The head's settings, as a suppression gets them."""

    score_threshold: Tensor  # [1]
    iou_threshold: Tensor  # [1]
    max_detections: int
    background: int  # its column
    across_classes: bool
    min_size: float


class Suppression(nn.Module):
    """Hard or soft NMS (Bodla et al., 2017). `roihead.ops.multiclass_nms` explains the first three arguments.

    Args:
        method: "hard", "linear" or "gaussian".
        class_thresholds: for any labels, a score threshold in place of the head's.
    """

    if TYPE_CHECKING:  # tensors or None
        labels: Any
        thresholds: Any

    def __init__(
        self,
        method: str = "hard",
        sigma: float = 0.5,
        min_score: float = 1.0,
        class_thresholds: Mapping[int, float] | None = None,
    ) -> None:
        super().__init__()
        own = {int(label): float(value) for label, value in (class_thresholds or {}).items()}
        if method not in ("hard", "linear", "gaussian"):
            raise ValueError(f"method must be 'hard', 'linear' or 'gaussian', not {method!r}")
        if not sigma > 0 or not all(0 <= value <= 1 for value in (min_score, *own.values())):
            raise ValueError("sigma must be positive, and min_score and class_thresholds within 0..1")
        self.method, self.sigma, self.min_score = method, float(sigma), float(min_score)
        self.register_buffer("labels", torch.tensor(list(own)) if own else None, persistent=False)
        self.register_buffer("thresholds", torch.tensor(list(own.values())) if own else None, persistent=False)

    def forward(self, boxes: Tensor, scores: Tensor, count: Tensor, image_sizes: Tensor, limits: Limits) -> Detections:
        """Takes unclipped `boxes` [B, R, classes or 1, 4] and `scores` [B, R, classes], with `count` [B] real rows."""
        thresholds = limits.score_threshold
        if self.labels is not None:
            thresholds = thresholds.expand(scores.size(2)).scatter(0, self.labels, self.thresholds.float())
        return multiclass_nms(
            boxes,
            scores,
            count,
            image_sizes,
            thresholds,
            limits.iou_threshold,
            limits.max_detections,
            limits.background,
            limits.across_classes,
            self.method,
            self.sigma,
            self.min_score,
            limits.min_size,
        )
