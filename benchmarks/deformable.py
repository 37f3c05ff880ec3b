"""Workloads of deformable convolution, and of deformable and precise RoI pooling."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.nn import functional

from roihead import ops

from .workloads import Setup, Workload

Call = Callable[..., Tensor]


def _forward_and_backward(
    name: str, ours: Call, peer: Call, inputs: Sequence[Tensor], peer_name: str = "torchvision"
) -> Iterator[Workload]:
    """Yields the forward pass, and then that with the backward pass to all inputs."""
    yield Workload(name, lambda: ours(*inputs), lambda: peer(*inputs), peer_name)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = ours(*inputs)
    grad = torch.randn_like(output) / output[:, 0].numel() ** 0.5  # so that sums over all pixels come out near 1

    def train(call: Call) -> Any:
        return torch.autograd.grad(call(*leaves), leaves, grad)

    yield Workload(f"{name}, with backward", lambda: train(ours), lambda: train(peer), peer_name)


def convolutions(setup: Setup) -> Iterator[Workload]:
    """Yields the 3x3 layers of a ResNet's last three stages, the second also with a mask, and one of a ResNeXt."""
    base = setup.channels
    for channels, stride, groups, masked in [
        (base // 2, 8, 1, False),
        (base, 16, 1, False),
        (base * 2, 32, 1, False),
        (base, 16, 1, True),
        (base * 2, 16, base // 8, False),
    ]:
        torch.manual_seed(0)
        height = setup.size[0] // stride
        width = setup.size[1] // stride
        weight = torch.randn(channels, channels // groups, 3, 3) / (9 * channels / groups) ** 0.5
        inputs = [torch.randn(1, channels, height, width), torch.randn(1, 18, height, width) * 2, weight]
        name = f"`deform_conv2d`, {channels} channels at {height}\N{MULTIPLICATION SIGN}{width}"
        if masked:
            inputs.append(torch.rand(1, 9, height, width))
            name += ", masked"
        if groups > 1:
            name += f", {groups} groups"
        ours = functools.partial(_convolve, ops.deform_conv2d)
        peer = functools.partial(_convolve, torchvision.ops.deform_conv2d)
        for workload in _forward_and_backward(name, ours, peer, [tensor.to(setup.device) for tensor in inputs]):
            # On a GPU, torch's convolutions round their factors to TF32 by default.
            yield dataclasses.replace(workload, tolerance=0.02) if setup.gpu else workload


def _convolve(function: Call, maps: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None = None) -> Tensor:
    return function(maps, offset, weight, padding=(1, 1), mask=mask)


def poolers(setup: Setup) -> Iterator[Workload]:
    """mmcv has no CPU kernel for either, so their peers are made of other ops."""
    boxes = setup.random_boxes(setup.boxes)
    maps = torch.randn(1, setup.channels // 4, setup.size[0] // 16, setup.size[1] // 16, device=setup.device)
    offsets = torch.randn(len(boxes), 2, 7, 7, device=setup.device)
    yield from _forward_and_backward(
        "`deform_roi_pool`",
        lambda maps, offsets: ops.deform_roi_pool(maps, [boxes], offsets, 7, 1 / 16, 2),
        lambda maps, offsets: _sample_moved_bins(maps, boxes / 16, offsets),
        [maps, offsets],
        "`grid_sample`",
    )
    yield from _forward_and_backward(
        "`prroi_pool`",
        lambda maps, boxes: ops.prroi_pool(maps, [boxes], 7, 1 / 16),
        lambda maps, boxes: _multiply_by_tents(maps, boxes / 16),
        [maps, boxes],
        "`matmul`",
    )


def _sample_moved_bins(maps: Tensor, boxes: Tensor, offsets: Tensor) -> Tensor:
    """Computes deformable RoI pooling with `grid_sample`, on 2x2 samples in each of 7x7 bins."""
    start = boxes[:, None, None, :2] - 0.5
    extent = (boxes[:, 2:] - boxes[:, :2])[:, None, None]
    steps = torch.arange(7, device=maps.device)
    size = maps.new_tensor([maps.size(3), maps.size(2)])
    bins = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=2) / 7 + 0.1 * offsets.permute(0, 2, 3, 1)
    within = maps.new_tensor([[1, 1], [1, 3], [3, 1], [3, 3]]) / 28
    bin_corners = (start + extent * bins).view(1, 1, -1, 2)
    sample_offsets = (extent * within[:, None, None, None]).expand(-1, -1, 7, 7, -1).reshape(1, 4, -1, 2)
    points = bin_corners + sample_offsets
    samples = functional.grid_sample(maps, points * 2 / (size - 1) - 1, padding_mode="border", align_corners=True)
    pooled = (samples * ((points >= -1) & (points <= size)).all(3)).mean(2)
    return pooled.view(-1, len(boxes), 7, 7).transpose(0, 1).contiguous()


def _multiply_by_tents(maps: Tensor, boxes: Tensor) -> Tensor:
    """Computes precise RoI pooling as two products with the integrals of the bilinear weights."""

    def weights(start: Tensor, end: Tensor, size: int) -> Tensor:
        bin_size = (end - start)[:, None, None] / 7
        edges = start[:, None, None] + bin_size * torch.arange(8, device=maps.device)[:, None]
        reach = (edges - torch.arange(size, device=maps.device)).clamp(-1, 1)
        return (reach - reach * reach.abs() / 2).diff(dim=1) / bin_size

    _, channels, height, width = maps.shape
    rows = weights(boxes[:, 1], boxes[:, 3], height)
    columns = weights(boxes[:, 0], boxes[:, 2], width)
    by_row = (rows.flatten(0, 1) @ maps[0].transpose(0, 1).flatten(1)).view(len(boxes), 7 * channels, width)
    return (by_row @ columns.transpose(1, 2)).view(-1, 7, channels, 7).transpose(1, 2).contiguous()
