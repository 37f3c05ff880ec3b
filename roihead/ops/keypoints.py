"""From heatmaps to keypoints.

Kernels: csrc/kernels/keypoints/.
Reference implementation: reference/keypoints.py.
"""

import torch
from torch import Tensor

from . import _library  # noqa: F401


def decode_keypoints(heatmaps: Tensor, boxes: Tensor, softmax_score: bool = False) -> Tensor:
    """Finds the peak of each heatmap, once resized bicubically to its box. Computed in csrc/kernels/keypoints/.

    The resized heatmap is never stored. A heatmap is enlarged at most 32 times, however large its box is.

    Args:
        heatmaps: [N, K, H, W] logits, for N boxes with K keypoints each.
        boxes: [N, 4]. A box that is not finite gives zeros.
        softmax_score: whether the score is exp(peak) over the heatmap's sum of exp, rather than the peak's logit.

    Returns:
        [N, K, 3] float32: x, y and score.
    """
    keypoints: Tensor = torch.ops.roihead.keypoints(heatmaps, boxes, softmax_score)
    return keypoints
