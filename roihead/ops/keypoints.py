"""From heatmaps to keypoints.

Kernels: csrc/kernels/keypoints/.
Reference implementation: reference/keypoints.py.
"""

import torch
from torch import Tensor

from . import _library  # noqa: F401


def decode_keypoints(heatmaps: Tensor, boxes: Tensor, softmax_score: bool = False) -> Tensor:
    """Finds the peak of each heatmap, once resized bicubically to its box. Computed in csrc/kernels/keypoints/.

    No resized heatmap is made. A box more than 32 times as large as its heatmap is searched on a grid of that zoom.

    Args:
        heatmaps: [N, K, H, W] logits.
        boxes: [N, 4]. One that is not finite gives zeros.
        softmax_score: whether the score is exp(peak) over the heatmap's sum of exp, rather than the peak's logit.

    Returns:
        [N, K, 3] float32: x, y and score.
    """
    keypoints: Tensor = torch.ops.roihead.keypoints(heatmaps, boxes, softmax_score)
    return keypoints
