"""Pasting predicted masks into an image, and cropping ground-truth masks for training.

Kernels: csrc/kernels/paste_masks/ and csrc/kernels/mask_targets/.
Reference implementations: reference/masks.py.
"""

import torch
from torch import Tensor

from . import _library  # noqa: F401


def paste_masks(
    masks: Tensor, boxes: Tensor, image_size: tuple[int, int], threshold: float | None = None, aligned: bool = False
) -> Tensor:
    """Stretches each mask over its box, on an image of zeros. Computed in csrc/kernels/paste_masks/. No gradient.

    Args:
        masks: [K, M, M] probabilities.
        boxes: [K, 4]. A box that is reversed or not finite gives an empty mask.
        image_size: height and width.
        threshold: must be above 0. If it is given, the result is bool, and true where the probability is at least
            the threshold. No float image is then made.
        aligned: True samples at the centres of the image's pixels, as detectron2 and MMDetection do. False is
            torchvision's method, which first truncates the box to whole pixels.

    Returns:
        [K, height, width], float32 or bool.
    """
    # The op reads only the height and width of this empty tensor.
    canvas = boxes.new_zeros(0, image_size[0], image_size[1])
    if threshold is None:
        pasted: Tensor = torch.ops.roihead.paste_masks(masks, boxes, canvas, aligned)
    else:
        pasted = torch.ops.roihead.paste_binary_masks(masks, boxes, canvas, aligned, threshold)
    return pasted


def mask_targets(
    masks: Tensor, boxes: Tensor, mask_index: Tensor, size: tuple[int, int], aligned: bool = False
) -> Tensor:
    """Crops bool or uint8 masks by adaptive RoIAlign, with no float copy. Computed in csrc/kernels/mask_targets/.

    Args:
        masks: [G, H, W]. Any value but 0 counts as 1.
        boxes: [K, 4].
        mask_index: [K] integers: for each box, the index of its mask among the G masks.
        size: the height and width of each crop.
        aligned: whether to correct for the half pixel between a pixel's index and its centre, as in `roi_align`.

    Returns:
        [K, *size] float32 in 0..1.
    """
    targets: Tensor = torch.ops.roihead.mask_targets(boxes, mask_index, masks, size[0], size[1], aligned)
    return targets
