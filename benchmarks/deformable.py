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


def _both_ways(
    name: str, ours: Call, peer: Call, given: Sequence[Tensor], peer_name: str = "torchvision"
) -> Iterator[Workload]:
    """The forward pass, and that with the backward pass to all of `given`."""
    yield Workload(name, lambda: ours(*given), lambda: peer(*given), peer_name)
    leaves, output = [tensor.detach().requires_grad_() for tensor in given], ours(*given)
    grad = torch.randn_like(output) / output[:, 0].numel() ** 0.5  # so that sums over all pixels come out near 1

    def train(call: Call) -> Any:
        return torch.autograd.grad(call(*leaves), leaves, grad)

    yield Workload(f"{name}, with backward", lambda: train(ours), lambda: train(peer), peer_name)


def convolutions(setup: Setup) -> Iterator[Workload]:
    """The 3x3 layers of a ResNet's last three stages, the second with a mask too, and the second of a ResNeXt."""
    usual = setup.channels
    layers = [(usual // 2, 8, 1, False), (usual, 16, 1, False), (usual * 2, 32, 1, False), (usual, 16, 1, True)]
    for channels, stride, groups, masked in [*layers, (usual * 2, 16, usual // 8, False)]:
        torch.manual_seed(0)
        height, width = (side // stride for side in setup.size)
        weight = torch.randn(channels, channels // groups, 3, 3) / (9 * channels / groups) ** 0.5
        given = [torch.randn(1, channels, height, width), torch.randn(1, 18, height, width) * 2, weight]
        given += [torch.rand(1, 9, height, width)] * masked
        ours, peer = (functools.partial(_convolve, home.deform_conv2d) for home in (ops, torchvision.ops))
        name = f"`deform_conv2d`, {channels} channels at {height}\N{MULTIPLICATION SIGN}{width}"
        name += ", masked" * masked + f", {groups} groups" * (groups > 1)
        for workload in _both_ways(name, ours, peer, [tensor.to(setup.device) for tensor in given]):
            # On a GPU, torch's convolutions round their factors to TF32 by default.
            yield dataclasses.replace(workload, tolerance=0.02) if setup.gpu else workload


def _convolve(function: Call, maps: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None = None) -> Tensor:
    return function(maps, offset, weight, padding=(1, 1), mask=mask)


def poolers(setup: Setup) -> Iterator[Workload]:
    """mmcv has no CPU kernel for either, so their peers are made of other ops."""
    boxes = setup.random_boxes(setup.boxes)
    maps = torch.randn(1, setup.channels // 4, setup.size[0] // 16, setup.size[1] // 16, device=setup.device)
    offsets = torch.randn(len(boxes), 2, 7, 7, device=setup.device)
    yield from _both_ways(
        "`deform_roi_pool`",
        lambda maps, offsets: ops.deform_roi_pool(maps, [boxes], offsets, 7, 1 / 16, 2),
        lambda maps, offsets: _sample_moved_bins(maps, boxes / 16, offsets),
        [maps, offsets],
        "`grid_sample`",
    )
    yield from _both_ways(
        "`prroi_pool`",
        lambda maps, boxes: ops.prroi_pool(maps, [boxes], 7, 1 / 16),
        lambda maps, boxes: _multiply_by_tents(maps, boxes / 16),
        [maps, boxes],
        "`matmul`",
    )


def _sample_moved_bins(maps: Tensor, boxes: Tensor, offsets: Tensor) -> Tensor:
    start, extent = boxes[:, None, None, :2] - 0.5, (boxes[:, 2:] - boxes[:, :2])[:, None, None]
    steps, size = torch.arange(7, device=maps.device), maps.new_tensor([maps.size(3), maps.size(2)])
    bins = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=2) / 7 + 0.1 * offsets.permute(0, 2, 3, 1)
    within = maps.new_tensor([[1, 1], [1, 3], [3, 1], [3, 3]]) / 28
    points = (start + extent * bins).view(1, 1, -1, 2) + (extent * within[:, None, None, None]).expand(
        -1, -1, 7, 7, -1
    ).reshape(1, 4, -1, 2)
    samples = functional.grid_sample(maps, points * 2 / (size - 1) - 1, padding_mode="border", align_corners=True)
    pooled = (samples * ((points >= -1) & (points <= size)).all(3)).mean(2)
    return pooled.view(-1, len(boxes), 7, 7).transpose(0, 1).contiguous()


def _multiply_by_tents(maps: Tensor, boxes: Tensor) -> Tensor:
    def weights(start: Tensor, end: Tensor, size: int) -> Tensor:
        bin_size = (end - start)[:, None, None] / 7
        edges = start[:, None, None] + bin_size * torch.arange(8, device=maps.device)[:, None]
        reach = (edges - torch.arange(size, device=maps.device)).clamp(-1, 1)
        return (reach - reach * reach.abs() / 2).diff(dim=1) / bin_size

    _, channels, height, width = maps.shape
    rows, columns = weights(boxes[:, 1], boxes[:, 3], height), weights(boxes[:, 0], boxes[:, 2], width)
    by_row = (rows.flatten(0, 1) @ maps[0].transpose(0, 1).flatten(1)).view(len(boxes), 7 * channels, width)
    return (by_row @ columns.transpose(1, 2)).view(-1, 7, channels, 7).transpose(1, 2).contiguous()
