"""Workloads of the two small trained detectors, on real images."""

import functools
import os
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import roihead
from roihead import ops

from .routes import each_route
from .workloads import Setup, Workload


def trained(setup: Setup, split: str) -> Iterator[tuple[str, Any, Any]]:
    """Each one's name, stock model and data."""
    shared = Path(os.environ.get("ROIHEAD_SHARED", Path(__file__).parents[2] / "shared"))
    if not (shared / "models").is_dir():
        print("No trained detectors: set ROIHEAD_SHARED to the folder of real images and detectors", file=sys.stderr)
        return
    from coco_folder import CocoFolder

    load = runpy.run_path(str(shared / "models" / "small_rcnn.py"))["trained"]
    for data, kind, name in (("bccd", "faster", "BCCD Faster R-CNN"), ("nuclei", "mask", "nuclei Mask R-CNN")):
        yield name, load(f"{data}_{kind}_rcnn").to(setup.device), CocoFolder(shared / "data" / data, split)


def _images(setup: Setup, data: Any) -> list[Tensor]:
    """The first few of the first image's size, since torchvision's export is made for one."""
    images = [data.image(index).to(setup.device) for index in range(setup.boxes // 100 + 1)]
    return [image for image in images if image.shape == images[0].shape][:5]


def whole(setup: Setup) -> Iterator[Workload]:
    for name, stock, data in trained(setup, "val"):
        images = [(image * 255).round().byte().permute(1, 2, 0).contiguous() for image in _images(setup, data)]
        yield from each_route(setup, name, stock, [image.cpu().numpy() for image in images])


def real_proposals(setup: Setup) -> Iterator[Workload]:
    for name, stock, data in trained(setup, "val"):
        with torch.no_grad():
            batch, _ = stock.transform(_images(setup, data)[:1])
            maps = stock.backbone(batch.tensors)
            proposals, _ = stock.rpn(batch, maps)
        peer = stock.roi_heads.box_roi_pool
        ours = ops.MultiScaleRoIAlign(peer.featmap_names, 7, 2, canonical_scale=peer.canonical_scale)
        calls = (functools.partial(pool, maps, proposals, batch.image_sizes) for pool in (ours, peer))
        yield Workload(f"pool, the {name}'s own maps and proposals", next(calls), next(calls))


def training(setup: Setup) -> Iterator[Workload]:
    """Forward and backward passes of the Mask R-CNN."""
    for name, stock, data in list(trained(setup, "train"))[1:]:
        examples = [
            (
                [data.image(i).to(setup.device)],
                [{key: value.to(setup.device) for key, value in data.target(i, masks=True).items()}],
            )
            for i in range(setup.boxes // 250 + 1)
        ]
        ours = torch.jit.script(roihead.convert(stock.train()))
        # The two draw different samples, so their losses only agree roughly.
        calls = functools.partial(_steps, ours, examples), functools.partial(_steps, stock, examples)
        yield Workload(f"training step of the {name}, scripted", *calls, tolerance=0.2, calls=len(examples))


def _steps(model: Any, examples: list[Any]) -> Tensor:
    totals = []
    for images, targets in examples:
        losses = model(images, targets)
        totals.append(torch.stack(list((losses if isinstance(losses, dict) else losses[0]).values())).sum())
        torch.autograd.grad(totals[-1], list(model.parameters()))
    return torch.stack(totals).mean().detach()
