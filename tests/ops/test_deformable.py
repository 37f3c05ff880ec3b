"""Deformable convolution and deformable and precise RoI pooling: by hand, and against torchvision and torch."""

import math

import pytest
import torch
from support.op_inputs.tensors import in_layout, random_boxes
from torch.nn import functional

from roihead import ops


@pytest.fixture
def torchvision_ops():
    return pytest.importorskip("torchvision.ops", reason="needs torchvision")


def with_gradients(output, leaves):
    """Returns the output, and the gradients of its sum of squares."""
    return [output, *torch.autograd.grad(output.square().sum(), leaves)]


CONVOLUTIONS = {
    "plain": {},
    "masked-groups": {"groups": 4, "offset_groups": 3, "masked": True, "layout": "channels_last"},
    "depthwise": {"groups": 12, "stride": (2, 1), "padding": (0, 2), "dilation": (1, 2), "kernel": (3, 2)},
    "as-initialised": {"spread": 0, "masked": True},  # every sample is on a pixel, where the gradient has a kink
}


def convolution(*, groups=1, offset_groups=1, masked=False, layout="contiguous", kernel=(3, 3), spread=2, **settings):
    settings = {"padding": (1, 1)} | settings
    maps = in_layout(torch.randn(2, 12, 6, 7), layout)
    weight = torch.randn(12, 12 // groups, *kernel)
    size = functional.conv2d(maps, weight, groups=groups, **settings).shape[2:]
    taps = offset_groups * math.prod(kernel)
    tensors = {"input": maps, "offset": torch.randn(2, 2 * taps, *size) * spread, "weight": weight}
    if masked:
        tensors |= {"bias": torch.randn(12), "mask": torch.rand(2, taps, *size)}
    return {name: tensor.double().requires_grad_() for name, tensor in tensors.items()}, settings


@pytest.mark.may_skip
@pytest.mark.parametrize("case", CONVOLUTIONS)
@pytest.mark.parametrize("wrap", [lambda function: function, torch.jit.script], ids=["eager", "scripted"])
def test_convolution_equals_torchvisions(case, wrap, torchvision_ops, device):
    tensors, settings = convolution(**CONVOLUTIONS[case])
    output = wrap(ops.deform_conv2d)(**{name: tensor.to(device) for name, tensor in tensors.items()}, **settings)
    assert output.is_contiguous()
    expected = torchvision_ops.deform_conv2d(**tensors, **settings)
    leaves = list(tensors.values())
    torch.testing.assert_close(with_gradients(output.cpu(), leaves), with_gradients(expected, leaves))


@pytest.mark.may_skip
@pytest.mark.parametrize("bias", [True, False])
def test_the_module_starts_as_torchvisions_and_has_its_state(bias, torchvision_ops, device):
    def make_module(library):
        torch.manual_seed(0)
        return library.DeformConv2d(12, 6, (3, 2), 2, 1, groups=3, bias=bias).double()

    ours = make_module(ops)
    theirs = make_module(torchvision_ops)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    tensors, _ = convolution(kernel=(3, 2), stride=2, masked=True)
    inputs = [tensors[name] for name in ("input", "offset", "mask")]
    ours = ours.to(device)
    for module in (ours, torch.jit.script(ours), torch.fx.symbolic_trace(ours)):
        torch.testing.assert_close(module(*(tensor.to(device) for tensor in inputs)).cpu(), theirs(*inputs))


def test_one_tap_by_hand(device):
    """The four outputs read the middle, half of a pixel and half of the zeros beside it, nothing, and nothing."""
    maps = torch.tensor([[[[1.0, 2], [4, 8]]]], device=device)
    offset = torch.tensor([[[[0.5, 0], [1, math.nan]], [[0.5, 0.5], [0, 0]]]], device=device, requires_grad=True)
    output = ops.deform_conv2d(maps, offset, torch.full([1, 1, 1, 1], 2.0, device=device))
    assert output.flatten().tolist() == [7.5, 2, 0, 0]
    assert torch.autograd.grad(output.sum(), offset)[0].flatten().tolist() == [9, 6, 0, 0, 5, -4, 0, 0]


def test_channels_last_autocast_and_no_images(device):
    maps = torch.randn(2, 4, 5, 6, device=device)
    offset = torch.randn(2, 18, 3, 4, device=device)
    layer = ops.DeformConv2d(4, 4, 3, channels_last=True).to(device)
    assert layer(maps, offset).is_contiguous(memory_format=torch.channels_last)
    with torch.autocast(device.type, torch.bfloat16):
        half = layer(maps, offset.bfloat16())
    half.sum().backward()
    torch.testing.assert_close(half, layer(maps, offset).bfloat16(), rtol=0, atol=0.05)
    assert not torch.autograd.grad(layer(maps[:0], offset[:0]).sum(), layer.weight)[0].any()


def test_training_does_not_keep_the_columns(device):
    maps = torch.randn(1, 32, 9, 9, device=device)
    offset = torch.randn(1, 18, 7, 7, device=device)
    sizes = []

    def record_size(tensor):
        sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        ops.DeformConv2d(32, 1, 3).to(device)(maps, offset)
    assert max(sizes) == maps.numel()


@pytest.mark.parametrize(
    ("offset", "mask", "message"),
    [
        ((1, 17, 3, 3), None, "offsets have 17 channels, but need 18 for each offset group"),
        ((1, 54, 3, 3), None, "features have 4 channels, which 3 offset groups do not divide"),
        ((1, 18, 5, 5), None, "offsets are 5 by 5, but the convolution's output is 3 by 3"),
        ((2, 18, 3, 3), None, r"features must have shape \[B C H W\], with 2 in dimension 0"),
        ((1, 18, 3, 3), (1, 36, 3, 3), "mask must have half of offset's 18 channels, but has 36"),
    ],
)
def test_wrong_shapes_are_refused(offset, mask, message, device):
    inputs = [torch.zeros(shape, device=device) for shape in ((1, 4, 5, 5), offset, mask) if shape]
    with pytest.raises((RuntimeError, ValueError), match=message):
        ops.DeformConv2d(4, 4, 3).to(device)(*inputs)


@pytest.mark.may_skip
@pytest.mark.parametrize("ratio", [0, 2])
def test_deformable_pooling_is_roi_align_of_each_moved_bin(ratio, torchvision_ops, device):
    maps = torch.randn(1, 3, 11, 13).double().requires_grad_()
    boxes = random_boxes(9, 22, 26, margin=0.3).double()
    offset = torch.randn(9, 2, 2, 3).double()
    size = (boxes[:, 2:] - boxes[:, :2])[:, :, None, None]
    bins = torch.stack(torch.meshgrid(torch.arange(3), torch.arange(2), indexing="xy"))
    bin_size = size / torch.tensor([3, 2])[:, None, None]
    start = boxes[:, :2, None, None] + bins * bin_size + 0.3 * size * offset
    moved = torch.cat([start, start + bin_size], dim=1).permute(0, 2, 3, 1).reshape(-1, 4)
    expected = torchvision_ops.roi_align(maps, [moved], 1, 0.5, ratio, True).view(9, 2, 3, 3).permute(0, 3, 1, 2)
    arguments = maps.to(device), [boxes.to(device)]
    pooled = ops.deform_roi_pool(*arguments, offset.to(device), (2, 3), 0.5, ratio, 0.3).cpu()
    torch.testing.assert_close(with_gradients(pooled, maps), with_gradients(expected, maps))
    unmoved = ops.deform_roi_pool(*arguments, None, (2, 3), 0.5, ratio).cpu()
    torch.testing.assert_close(unmoved, torchvision_ops.roi_align(maps, [boxes], (2, 3), 0.5, ratio, True))


def ramp(device):
    return (torch.arange(20.0) + 100 * torch.arange(20.0)[:, None]).to(device)[None, None]


def test_deformable_pooling_of_a_ramp(device):
    """The first bin's centre, (8.5, 5.5), moves right by 10% of the width of 10, and up by 20% of the height of 4."""
    boxes = torch.tensor([[0, 4, 4, 14, 8], [0, math.nan, math.nan, math.nan, math.nan]], device=device)
    offset = torch.tensor([[1.0, -2]] * 2, device=device).view(2, 2, 1, 1).requires_grad_()
    pooled = ops.deform_roi_pool(ramp(device), boxes, offset, 1)
    assert pooled.flatten().tolist() == pytest.approx([479.5, 0])
    assert torch.autograd.grad(pooled.sum(), offset)[0].flatten().tolist() == pytest.approx([1, 40, 0, 0], rel=1e-4)


@pytest.mark.not_emulated
def test_a_large_output_of_mostly_other_levels_boxes(device):
    """Past 32 MB a CPU leaves their zeros to the system."""
    boxes = torch.full([700, 4], math.nan, device=device)
    offset = torch.zeros(700, 2, 7, 7, device=device)
    boxes[[0, 350, -1]] = torch.tensor([0.0, 0, 3, 3], device=device)
    pooled = ops.deform_roi_pool(torch.ones(1, 256, 4, 4, device=device), [boxes], offset, 7)
    torch.testing.assert_close(pooled.sum((1, 2, 3)), boxes[:, 0].isfinite() * 256.0 * 49)


def test_precise_pooling_by_hand(device):
    boxes = torch.tensor([[2.0, 3, 5.5, 4], [5, 5, 5, 9], [9, 9, 3, 3]], device=device, requires_grad=True)
    pooled = ops.prroi_pool(ramp(device), [boxes], 1)
    assert pooled.flatten().tolist() == pytest.approx([353.75, 0, 0])
    grad = torch.autograd.grad(pooled.sum(), boxes)[0].flatten().tolist()
    assert grad == pytest.approx([0.5, 50, 0.5, 50] + [0] * 8, rel=1e-3)
    # One pixel is a tent whose volume is 1. A huge box costs no more than the map.
    boxes = torch.tensor([[0.0, 0, 1, 1], [-5, -1, 5, 1], [-1e9, -1e9, 1e9, 1e9]], device=device)
    pooled = ops.prroi_pool(torch.ones(1, 1, 1, 1, device=device), [boxes], 1)
    assert pooled.flatten().tolist() == pytest.approx([1 / 4, 1 / 20, 1 / 4e18], rel=1e-6, abs=0)


def test_precise_pooling_is_the_limit_of_dense_sampling(device):
    maps = torch.randn(1, 2, 6, 7)
    boxes = random_boxes(5, 6, 7, margin=0.2)
    fractions = (torch.arange(200) + 0.5)[:, None] / 200
    x, y = (torch.lerp(boxes[:, None, :2], boxes[:, None, 2:], fractions) / torch.tensor([3, 2.5]) - 1).unbind(2)
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), dim=3)
    expected = functional.avg_pool2d(functional.grid_sample(maps.expand(5, -1, -1, -1), grid, align_corners=True), 100)
    pooled = torch.jit.script(ops.PrRoIPool(2, 0.5))(maps.to(device), [2 * boxes.to(device)])
    torch.testing.assert_close(pooled.cpu(), expected, rtol=0, atol=1e-3)
