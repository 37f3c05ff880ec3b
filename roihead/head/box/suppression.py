"""Selects the detections from every proposal's boxes and scores."""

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
    background: int  # the background's column in the scores
    across_classes: bool  # whether boxes of different classes suppress each other
    min_size: float  # a box with a shorter side than this is dropped


class Suppression(nn.Module):
    """Hard or soft NMS (Bodla et al., 2017). `roihead.ops.multiclass_nms` explains the first three arguments.

    Args:
        method: "hard", "linear" or "gaussian".
        class_thresholds: maps a label to a score threshold, which replaces the head's threshold for that class.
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
        by_label = {int(label): float(threshold) for label, threshold in (class_thresholds or {}).items()}
        if method not in ("hard", "linear", "gaussian"):
            raise ValueError(f"method must be 'hard', 'linear' or 'gaussian', not {method!r}")
        if not sigma > 0 or not all(0 <= threshold <= 1 for threshold in (min_score, *by_label.values())):
            raise ValueError("sigma must be positive, and min_score and class_thresholds within 0..1")
        self.method = method
        self.sigma = float(sigma)
        self.min_score = float(min_score)
        labels = torch.tensor(list(by_label)) if by_label else None
        thresholds = torch.tensor(list(by_label.values())) if by_label else None
        self.register_buffer("labels", labels, persistent=False)
        self.register_buffer("thresholds", thresholds, persistent=False)

    def check_labels(self, num_classes: int, background: int) -> None:
        """Raises an error unless every label in `class_thresholds` is a foreground class."""
        labels = [] if self.labels is None else self.labels.tolist()
        if not all(0 <= label < num_classes and label != background for label in labels):
            raise ValueError(
                f"class_thresholds has the labels {labels}, but num_classes is {num_classes}, and {background} is the "
                "background"
            )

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
