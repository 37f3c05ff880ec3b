"""Says which object, if any, each box should learn to find."""

from torch import Tensor, nn

from ...ops import match_boxes
from ..targets import GroundTruth


class Matcher(nn.Module):
    """Matches each box to the object that it overlaps most.

    Args:
        foreground_iou: a box whose IoU with an object is at least this is foreground.
        background_iou: a box whose best IoU is below this is background. Boxes between the two limits are left out.
        keep_best: whether the boxes that overlap an object most are foreground, however low their IoU is.
    """

    def __init__(self, foreground_iou: float = 0.5, background_iou: float = 0.5, keep_best: bool = False) -> None:
        super().__init__()
        if background_iou > foreground_iou:
            raise ValueError(f"background_iou {background_iou} must not be above foreground_iou {foreground_iou}")
        self.foreground_iou = float(foreground_iou)
        self.background_iou = float(background_iou)
        self.keep_best = keep_best

    def forward(self, boxes: Tensor, gt: GroundTruth) -> Tensor:
        """Returns an integer [B, N] for each of `boxes` [B, N, 4].

        The integer is the index of the box's object, -1 for the background, or -2 for a box to leave out of training.
        """
        return match_boxes(boxes, gt.boxes, gt.count, self.foreground_iou, self.background_iou, self.keep_best)
