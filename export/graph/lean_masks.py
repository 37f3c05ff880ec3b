"""The usual mask predictor, rearranged for inference."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from roihead.head import RoIHead
from roihead.head.box.layers import at_most_last


class LeanMaskPredictor(nn.Module):
    """It gives only each row's own class. Its upsampling is a plain convolution, which every runtime does best."""

    def __init__(self, upsample: Any, logits: Any) -> None:
        super().__init__()
        self.spread = nn.Conv2d(upsample.in_channels, 4 * upsample.out_channels, 1)
        # Its channels are those of the four pixels that each one becomes, in turn.
        self.spread.weight.data = upsample.weight.permute(2, 3, 1, 0).reshape(self.spread.weight.shape).clone()
        self.spread.bias = nn.Parameter(upsample.bias.repeat(4))
        self.weights, self.biases = nn.Parameter(logits.weight[:, :, 0, 0].clone()), nn.Parameter(logits.bias.clone())
        self.takes_labels = True  # see "Note: markers" in head/box/stage.py

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        """[N, 1, 2H, 2W]."""
        height, width, own = x.size(2), x.size(3), at_most_last(labels, self.weights.size(0))
        pixels = self.spread(x).relu().permute(0, 2, 3, 1).reshape(-1, height * width * 4, self.weights.size(1))
        logits = (pixels @ self.weights[own].unsqueeze(2) + self.biases[own][:, None, None]).view(-1, height, width, 4)
        return functional.pixel_shuffle(logits.permute(0, 3, 1, 2), 2)


def use_lean_masks(head: Any) -> None:
    """Only in place of stock layers with no hooks, and of a copy that will not train."""
    predictor = head.mask_predictor
    # A subclass of the head may call its predictor.
    if type(head) is not RoIHead or not isinstance(predictor, nn.Sequential) or len(predictor) != 3:
        return
    layers: list[Any] = list(predictor)
    kinds, (upsample, _, logits) = list(map(type, layers)), layers
    is_stock = kinds == [nn.ConvTranspose2d, nn.ReLU, nn.Conv2d] and type(predictor).forward is nn.Sequential.forward
    if not is_stock or any(x._forward_hooks or x._forward_pre_hooks for x in predictor.modules()):
        return
    shapes = [(x.kernel_size, x.stride, x.padding, x.dilation, x.groups, x.bias is None) for x in (upsample, logits)]
    if shapes == [((side, side), (side, side), (0, 0), (1, 1), 1, False) for side in (2, 1)]:
        head._check_mask_count(logits.bias[None], head.num_classes)
        head.mask_predictor = LeanMaskPredictor(upsample, logits).eval()
