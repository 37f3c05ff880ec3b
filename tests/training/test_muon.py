"""The optimiser of the designed models, and the convolutions that they keep in float32."""

import copy

import pytest
import torch
from timm.layers import create_conv2d
from torch import nn

from roihead.training.depthwise import speed_up_depthwise
from roihead.training.muon import Muon, orthogonalise

OPTIONS = {"lr": 0.01, "weight_decay": 0.1}


@pytest.mark.parametrize("shape", [(32, 80), (80, 32)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    in_that_basis = left.T @ orthogonalise(left * torch.logspace(0, -2, 32) @ right) @ right.T
    values = in_that_basis.diagonal()
    torch.testing.assert_close(in_that_basis, values.diag(), rtol=0, atol=1e-4)
    assert 0.6 < values.min() <= values.max() < 1.25


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon to compare with")
def test_steps_are_those_of_torchs_muon_and_adamw():
    convolution = torch.randn(32, 8, 3, 3).to(memory_format=torch.channels_last)
    start = [convolution, torch.randn(64, 32), torch.randn(3, 64), torch.randn(64)]
    ours = [nn.Parameter(value.clone()) for value in start]
    theirs = [nn.Parameter((value.flatten(1) if value.dim() == 4 else value).clone()) for value in start]
    optimisers = [
        Muon([{"params": ours, **OPTIONS}], torch.float32),
        torch.optim.Muon(theirs[:2], momentum=0.9, adjust_lr_fn="match_rms_adamw", **OPTIONS),
        torch.optim.AdamW(theirs[2:], **OPTIONS),
    ]
    for _ in range(4):
        for our, their in zip(ours, theirs, strict=True):
            our.grad = torch.randn_like(our)
            their.grad = our.grad.reshape(their.shape).clone()
        for optimiser in optimisers:
            optimiser.step()
    for first, our, their in zip(start, ours, theirs, strict=True):
        expected = their.view(first.shape) - first
        assert (our - first - expected).norm() < 0.02 * expected.norm()  # torch's computes in bfloat16


def test_a_step_that_overflows_changes_nothing():
    layer = nn.Linear(32, 32)
    optimiser = Muon([{"params": list(layer.parameters()), **OPTIONS}], torch.float32)
    scaler = torch.amp.GradScaler("cpu")
    for factor in (torch.inf, 1.0, torch.nan, 1.0):
        weights, state = copy.deepcopy((layer.state_dict(), optimiser.state_dict()["state"]))
        scaler.scale(layer(torch.randn(4, 32)).sum() * factor).backward()
        scaler.unscale_(optimiser)
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        assert layer.weight.isfinite().all()
        assert [torch.equal(value, weights[key]) for key, value in layer.state_dict().items()] == [factor != 1] * 2
        if state and factor != 1:
            torch.testing.assert_close(optimiser.state_dict()["state"], state, rtol=0, atol=0)


def test_the_state_moves_to_the_device_of_the_parameters():
    weight = nn.Parameter(torch.randn(32, 32))
    optimiser = Muon([{"params": [weight]}], torch.float32)
    assert optimiser.step(lambda: weight.sum().backward() or 7) == 7
    elsewhere = Muon([{"params": [nn.Parameter(weight.to("meta"))]}], torch.float32)
    elsewhere.load_state_dict(optimiser.state_dict())
    [state] = elsewhere.state.values()
    assert {name: value.device.type for name, value in state.items()} == {"step": "meta", "momentum": "meta"}


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize("options", [{"stride": 2}, {"kernel_size": 5, "dilation": 2, "bias": True}])
def test_a_slow_depthwise_convolution_computes_in_float32(options, scripted):
    layer = create_conv2d(8, 8, depthwise=True, **{"kernel_size": 3} | options)
    image = torch.randn(2, 8, 9, 9)
    expected = layer(image)
    [expected_gradient] = torch.autograd.grad(expected.square().sum(), layer.weight)
    speed_up_depthwise(layer)
    module = torch.jit.script(layer) if scripted else layer
    with torch.autocast("cpu", torch.bfloat16), torch.jit.optimized_execution(False):
        output = module(image)
        assert module(image.bfloat16()).dtype == torch.bfloat16
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(torch.autograd.grad(output.square().sum(), layer.weight)[0], expected_gradient)


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (9, 8)])
def test_a_split_depthwise_convolution_equals_the_whole(size, scripted):
    layer = create_conv2d(8, 8, kernel_size=5, depthwise=True, bias=True)
    image = torch.randn(2, 8, *size, requires_grad=True)
    leaves = image, layer.weight, layer.bias
    expected = layer(image)
    speed_up_depthwise(layer)
    assert type(layer) is not torch.nn.Conv2d
    output = (torch.jit.script(layer) if scripted else layer)(image)
    torch.testing.assert_close(output, expected)
    gradients = [torch.autograd.grad(result.square().sum(), leaves) for result in (output, expected)]
    torch.testing.assert_close(*gradients)
