"""Says which object, if any, each box should learn to find."""

from torch import Tensor, nn

from ...ops import match_boxes
from ..targets import GroundTruth


class Matcher(nn.Module):
    """Matches each box to the object that it overlaps most. The arguments are those of `Sampler`."""

    def __init__(self, foreground_iou: float = 0.5, background_iou: float = 0.5, keep_best: bool = False) -> None:
        super().__init__()
        if background_iou > foreground_iou:
            raise ValueError(f"background_iou {background_iou} must not be above foreground_iou {foreground_iou}")
        self.foreground_iou = float(foreground_iou)
        self.background_iou = float(background_iou)
        self.keep_best = keep_best

    def forward(self, boxes: Tensor, gt: GroundTruth) -> Tensor:
        """Returns [B, N] integers for `boxes` [B, N, 4]: the object, -1 for the background, or -2 to leave it out."""
        return match_boxes(boxes, gt.boxes, gt.count, self.foreground_iou, self.background_iou, self.keep_best)
