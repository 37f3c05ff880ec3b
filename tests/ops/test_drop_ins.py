"""The ops with torchvision's names, against torchvision, on seeded random calls."""

import functools
import inspect
import random

import pytest
import torch
from support.op_inputs.tensors import in_layout, random_boxes

from roihead import ops

pytestmark = [pytest.mark.may_skip, pytest.mark.not_emulated]
POOLERS = {"roi_align": "RoIAlign", "roi_pool": "RoIPool", "ps_roi_align": "PSRoIAlign", "ps_roi_pool": "PSRoIPool"}


@pytest.fixture
def torchvision_ops():
    return pytest.importorskip("torchvision.ops", reason="needs torchvision")


@pytest.mark.parametrize(
    "name", [*POOLERS, *POOLERS.values(), "nms", "batched_nms", "MultiScaleRoIAlign", "deform_conv2d", "DeformConv2d"]
)
def test_signatures_begin_with_torchvisions(name, torchvision_ops):
    def parameters(library):
        signature = inspect.signature(getattr(library, name))
        return [(parameter.name, parameter.default) for parameter in signature.parameters.values()]

    ours = parameters(ops)
    expected = parameters(torchvision_ops)
    assert ours[: len(expected)] == expected


@pytest.mark.parametrize("name", POOLERS)
@pytest.mark.parametrize("seed", range(12))
def test_pooling_forward_and_backward(name, seed, torchvision_ops, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    size = rng.choice([(1, 1), (2, 5), (3, 3), (7, 4)])
    dtype = [torch.float32, torch.float64, torch.float16, torch.bfloat16][seed % 4]
    wide_dtype = torch.promote_types(dtype, torch.float32)  # torchvision would round boxes and sums in a half type
    channels = rng.choice([1, 3, 19]) * (size[0] * size[1] if name.startswith("ps_") else 1)
    maps = in_layout(torch.randn(2, channels, 17, 23).to(dtype), rng.choice(["contiguous", "channels_last", "strided"]))
    boxes = [random_boxes(count, 50, 70, margin=0.3).to(wide_dtype) for count in (9, rng.choice([0, 4]))]
    options = {"spatial_scale": rng.choice([0.25, 1 / 3])}
    if "align" in name:
        options["sampling_ratio"] = rng.choice([-1, 1, 3])
    if name == "roi_align":
        options["aligned"] = rng.random() < 0.5
    if seed % 3 == 0:
        rois = torchvision_ops._utils.convert_boxes_to_roi_format(boxes).to(device)
    else:
        rois = [image_boxes.to(device) for image_boxes in boxes]
    if seed < 4:
        pool = functools.partial(getattr(ops, name), output_size=size, **options)
    elif seed < 8:
        pool = functools.partial(torch.jit.script(getattr(ops, name)), output_size=size, **options)
    else:
        pool = torch.jit.script(getattr(ops, POOLERS[name])(size, **options))

    our_input = maps.to(device).requires_grad_()
    their_input = maps.detach().to(wide_dtype).clone().requires_grad_()
    pooled = pool(our_input, rois)
    expected = getattr(torchvision_ops, name)(their_input, boxes, size, **options)
    tolerance = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 300 * torch.finfo(wide_dtype).eps, "check_device": False}
    torch.testing.assert_close(pooled, expected.to(dtype), **tolerance)
    assert pooled.is_contiguous()

    grad = torch.randn_like(expected).to(dtype)
    if name == "ps_roi_pool":
        # torchvision's backward pass clips bins to one more row and column than its forward pass does, so for a box at
        # that edge it is not the gradient of its own result. test_gradcheck covers ours there.
        grad[(torch.cat(boxes)[:, 2:] * options["spatial_scale"] > torch.tensor([20, 14])).any(1)] = 0
    [our_grad] = torch.autograd.grad(pooled, our_input, grad.to(device))
    [their_grad] = torch.autograd.grad(expected, their_input, grad.to(wide_dtype))
    torch.testing.assert_close(our_grad, their_grad.to(dtype), **tolerance)


@pytest.mark.parametrize("count", [0, 1, 19, 989, 5001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nms(count, dtype, torchvision_ops, device):
    boxes = random_boxes(count, 90, 130, margin=0.3).to(dtype)
    scores = torch.randperm(count).to(dtype)
    idxs = torch.randint(5, [count])
    on_device = [tensor.to(device) for tensor in (boxes, scores, idxs)]
    for wrap in (lambda function: function, torch.jit.script):
        torch.testing.assert_close(wrap(ops.nms)(*on_device[:2], 0.6).cpu(), torchvision_ops.nms(boxes, scores, 0.6))
        torch.testing.assert_close(
            wrap(ops.batched_nms)(*on_device, 0.3).cpu(), torchvision_ops.batched_nms(boxes, scores, idxs, 0.3)
        )


def test_nms_of_bare_empty_tensors(torchvision_ops, device):
    empty = torch.tensor([], device=device)
    for function in (ops.batched_nms, torch.jit.script(ops.batched_nms)):
        torch.testing.assert_close(
            function(empty, empty, empty, 0.5), torchvision_ops.batched_nms(empty, empty, empty, 0.5)
        )


def test_torch_fx_traces_the_modules_and_nms():
    maps = torch.rand(1, 8, 12, 12)
    boxes = random_boxes(5, 24, 24)
    modules = [ops.RoIAlign(2, 0.5, 2), ops.RoIPool(2, 0.5), ops.PSRoIAlign(2, 0.5, 2), ops.PSRoIPool(2, 0.5)]
    modules += [ops.RoIAlignAvg(2, 2, 0.5), ops.RoIAlignMax(2, 2, 0.5), ops.RoICrop(2, 0.5), ops.PrRoIPool(2, 0.5)]
    calls = [(module, (maps, rois)) for module in modules for rois in ([boxes], torch.nn.functional.pad(boxes, (1, 0)))]
    for strides in (None, [2]):
        calls += [(ops.MultiScaleRoIAlign(["a"], 2, 2, strides=strides), ({"a": maps}, [boxes], [(24, 24)]))]
    calls += [(ops.PyramidRoIAlign(2, [2]), ([maps], boxes, torch.zeros(5).int()))]
    calls += [(lambda boxes, scores: ops.nms(boxes, scores, 0.1), (boxes, torch.rand(5)))]
    for module, inputs in calls:
        torch.testing.assert_close(torch.fx.symbolic_trace(module)(*inputs), module(*inputs))


def test_quantized_tensors_are_refused():
    maps = torch.quantize_per_tensor(torch.rand(1, 1, 4, 4), 0.1, 0, torch.quint8)
    with pytest.raises(NotImplementedError, match="QuantizedCPU"):
        ops.roi_align(maps, [torch.ones(1, 4)], 2)


@pytest.mark.parametrize(
    ("shape", "call"),
    [
        ((2, 5), lambda x: ops.box_iou_rotated(x, x.detach(), True, True)),
        ((1, 4, 4), lambda x: ops.paste_masks(x, torch.ones(1, 4), (5, 5))),
        ((1, 2, 4, 4), lambda x: ops.decode_keypoints(x, torch.ones(1, 4))),
        ((1, 4, 4, 3), lambda x: ops.resize_frames(x, 8, 8)[0]),
    ],
)
def test_a_loss_on_an_op_with_no_gradient_is_an_error(shape, call):
    tensor = torch.rand(shape, requires_grad=True)
    loss = call(tensor).sum() + tensor.sum()
    with pytest.raises(NotImplementedError, match="has no gradient"):
        loss.backward()
