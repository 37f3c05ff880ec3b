"""Workloads of the mask and keypoint branches."""

import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import roi_heads

import roihead
from roihead import RoIHead, ops
from roihead.head import BoxLayers

from .workloads import STRIDES, Setup, Workload


def decoding(setup: Setup) -> Iterator[Workload]:
    boxes, size = setup.random_boxes(setup.boxes // 10), (setup.size[0], setup.size[1] - 11)
    boxes[:, 0::2].clamp_(max=size[1])
    masks = torch.rand(len(boxes), 28, 28, device=setup.device)
    yield Workload(
        "paste",
        lambda: ops.paste_masks(masks, boxes, size),
        lambda: roi_heads.paste_masks_in_image(masks[:, None], boxes, size)[:, 0],
    )
    heatmaps = torch.nn.functional.interpolate(
        torch.randn(len(boxes), 17, 7, 7, device=setup.device), 56, mode="bicubic"
    )
    yield Workload(
        "keypoints",
        lambda: ops.decode_keypoints(heatmaps, boxes)[:, :, 2],
        lambda: roi_heads.heatmaps_to_keypoints(heatmaps, boxes)[1],
    )


def sparse_masks(setup: Setup) -> Iterator[Workload]:
    """A head with a mask branch and a negligible box branch, with 5 real detections in its 100 slots against 100."""
    if setup.gpu:  # where the branch runs on every slot
        return
    import onnxruntime

    head = RoIHead(setup.channels, 2, STRIDES, masks=True, box_head=BoxLayers(setup.channels * 49, 8), nms_thresh=1)
    head = head.eval().requires_grad_(False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.register_custom_ops_library(roihead.library_path("onnxruntime"))
    with tempfile.TemporaryDirectory() as folder:
        roihead.export.export_onnx(head, f"{folder}/head.onnx")
        session = onnxruntime.InferenceSession(f"{folder}/head.onnx", options)
    maps, proposals = list(setup.pyramid().values()), setup.random_boxes(100)[None]

    def in_onnxruntime(features: list[Tensor], *rest: Tensor) -> dict[str, Tensor]:
        feed = {
            value.name: tensor.numpy() for value, tensor in zip(session.get_inputs(), [*features, *rest], strict=True)
        }
        return {"count": torch.from_numpy(session.run(["count", "masks"], feed)[0])}

    def with_detections(run: Any, count: int) -> Callable[[], Tensor]:
        """The call gives 0 if there are indeed that many."""
        inputs = maps, proposals, *(torch.tensor([value], dtype=torch.int32) for value in (count, setup.size))
        return lambda: run(*inputs)["count"] / count - 1

    for name, run in (("torch", head), ("ONNX Runtime", in_onnxruntime)):
        yield Workload(
            f"mask branch in {name}, 5 detections",
            with_detections(run, 5),
            with_detections(run, 100),
            "itself, with 100",
        )


def training(setup: Setup) -> Iterator[Workload]:
    """A forward and backward pass of the trained nuclei detector, on a real image."""
    shared = Path(os.environ.get("ROIHEAD_SHARED", Path(__file__).parents[2] / "shared"))
    spec = importlib.util.spec_from_file_location("small_rcnn", shared / "models" / "small_rcnn.py")
    if not (shared / "models").is_dir() or spec is None or spec.loader is None:
        print("No training workload: set ROIHEAD_SHARED to the folder of real images and detectors", file=sys.stderr)
        return
    from coco_folder import CocoFolder

    models = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(models)
    stock = models.trained("nuclei_mask_rcnn").to(setup.device).train()
    data = CocoFolder(shared / "data" / "nuclei", "train")
    examples = [
        (
            [data.image(i).to(setup.device)],
            [{key: value.to(setup.device) for key, value in data.target(i, masks=True).items()}],
        )
        for i in range(setup.boxes // 250 + 1)
    ]

    def steps(model: Any) -> Callable[[], Tensor]:
        def run() -> Tensor:
            totals = []
            for images, targets in examples:
                losses = model(images, targets)
                totals.append(torch.stack(list((losses if model is stock else losses[0]).values())).sum())
                torch.autograd.grad(totals[-1], list(model.parameters()))
            return torch.stack(totals).mean().detach()

        return run

    # The two draw different samples, so their losses only agree roughly.
    name = f"{len(examples)} training steps of the nuclei detector, scripted"
    yield Workload(name, steps(torch.jit.script(roihead.convert(stock))), steps(stock), tolerance=0.2)
