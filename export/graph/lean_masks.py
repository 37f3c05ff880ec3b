"""The default mask predictor, rearranged so that inference computes less."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from roihead.head import RoIHead
from roihead.head.tensors import clamp_index


class LeanMaskPredictor(nn.Module):
    """Gives the same masks as a `MaskPredictor`, with less work.

    It predicts only the mask of each detection's class, rather than a mask for every class. It also replaces the
    transposed convolution with a 1 by 1 convolution and a pixel shuffle, which runtimes run faster.

    Args:
        upsample, logits: the 2 by 2 transposed convolution and the 1 by 1 convolution of a `MaskPredictor`.
    """

    def __init__(self, upsample: Any, logits: Any) -> None:
        super().__init__()
        # The transposed convolution turns each pixel into four subpixels. This convolution outputs all the channels of
        # the first subpixel, then all the channels of the second, and so on. So the weight goes from [in, out, 2, 2] to
        # [2, 2, out, in], and then to [4 * out, in, 1, 1].
        self.subpixels = nn.Conv2d(upsample.in_channels, 4 * upsample.out_channels, 1)
        self.subpixels.weight.data = upsample.weight.permute(2, 3, 1, 0).reshape(self.subpixels.weight.shape).clone()
        self.subpixels.bias = nn.Parameter(upsample.bias.repeat(4))
        self.class_weights = nn.Parameter(logits.weight[:, :, 0, 0].clone())
        self.class_biases = nn.Parameter(logits.bias.clone())
        self.takes_labels = True  # tells the head to pass each detection's class to `forward`

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        """Returns the logits [N, 1, 2H, 2W] for features [N, C, H, W]."""
        height = x.size(2)
        width = x.size(3)
        num_masks, channels = self.class_weights.shape
        index = clamp_index(labels, num_masks)
        # [N, H * W * 4, C]: one vector for each subpixel, which is then multiplied by the weights of the RoI's class.
        pixels = self.subpixels(x).relu().permute(0, 2, 3, 1).reshape(-1, height * width * 4, channels)
        logits = pixels @ self.class_weights[index].unsqueeze(2) + self.class_biases[index][:, None, None]
        return functional.pixel_shuffle(logits.view(-1, height, width, 4).permute(0, 3, 1, 2), 2)


def use_lean_masks(head: Any) -> None:
    """Replaces the mask predictor if it is the default one. Call it only on a copy that will not train."""
    if type(head) is not RoIHead:  # a subclass may call its predictor without labels
        return
    if _is_default_predictor(head.mask_predictor):
        upsample, _, logits = head.mask_predictor
        head.check_mask_count(len(logits.bias), head.num_classes)
        head.mask_predictor = LeanMaskPredictor(upsample, logits).eval()


def _is_default_predictor(predictor: Any) -> bool:
    """Returns whether it has exactly the layers of a `MaskPredictor`, with no hook and no override."""
    if not isinstance(predictor, nn.Sequential) or type(predictor).forward is not nn.Sequential.forward:
        return False
    if [type(layer) for layer in predictor] != [nn.ConvTranspose2d, nn.ReLU, nn.Conv2d]:
        return False
    if any(module._forward_hooks or module._forward_pre_hooks for module in predictor.modules()):
        return False
    upsample, _, logits = predictor
    return _is_plain_convolution(upsample, size=2) and _is_plain_convolution(logits, size=1)


def _is_plain_convolution(layer: Any, size: int) -> bool:
    """Returns whether its kernel and stride have this size, and it has a bias and no padding, dilation or groups."""
    return (
        layer.kernel_size == (size, size)
        and layer.stride == (size, size)
        and layer.padding == (0, 0)
        and layer.dilation == (1, 1)
        and layer.groups == 1
        and layer.bias is not None
    )
