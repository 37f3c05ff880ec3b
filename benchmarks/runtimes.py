"""Workloads inside ONNX Runtime, against its own RoiAlign and against torchvision's own export."""

import io
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torchvision
from torch import Tensor, nn

import roihead
from roihead import RoIHead, ops
from roihead.head import BoxLayers

from .workloads import CLASSES, NAMES, STRIDES, Setup, Workload, stock_head

Runner = Callable[..., list[Tensor]]


def session(model: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    # Or one side's idle threads would take the cores while the other runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.register_custom_ops_library(roihead.library_path("onnxruntime"))
    return onnxruntime.InferenceSession(model, options)


class TimedSession:
    """Keeps the time of its last run."""

    def __init__(self, model: bytes) -> None:
        self._session, self.milliseconds = session(model), 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def run(self, *arguments: Any) -> Any:
        start = time.perf_counter()
        results = self._session.run(*arguments)
        self.milliseconds = (time.perf_counter() - start) * 1000
        return results


def predictor(path: Path, masks: str = "float") -> tuple[Any, TimedSession]:
    """On the CPU, in a session with the same options as the peer's."""
    with mock.patch("onnxruntime.InferenceSession", return_value=(timed := TimedSession(path.read_bytes()))):
        return roihead.export.Predictor(path, provider="cpu", masks=masks, threads=torch.get_num_threads()), timed


def runner(model: bytes) -> Runner:
    loaded = session(model)
    names = [value.name for value in loaded.get_inputs()]

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return [torch.from_numpy(array) for array in loaded.run(None, feed)]

    return run


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def traced(function: Callable[..., Any], inputs: Sequence[Tensor], *parts: nn.Module) -> bytes:
    """By the older exporter, which alone takes torchvision's R-CNNs. `parts` hold the function's weights."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(_Function(function, *parts).eval(), tuple(inputs), file, opset_version=18, dynamo=False)  # type: ignore[arg-type]
    return file.getvalue()


def _exported(head: RoIHead) -> Runner:
    with tempfile.TemporaryDirectory() as folder:
        roihead.export.export_onnx(head, path := Path(folder, "head.onnx"))
        return runner(path.read_bytes())


def in_onnxruntime(setup: Setup) -> Iterator[Workload]:
    if setup.gpu:
        return
    maps, boxes = list(setup.pyramid().values()), setup.random_boxes(setup.boxes)
    pool = ops.PyramidRoIAlign(7, STRIDES)
    # The peer is spared the sorting into levels, and the merging of their results.
    level, order = torch.bucketize(torchvision.ops.box_area(boxes), torch.tensor(pool.level_areas), right=True).sort()
    rois = nn.functional.pad(boxes[order], (1, 0)).split(level.bincount(minlength=len(maps)).tolist())
    inputs = *maps, boxes[order], torch.zeros(len(boxes), dtype=torch.int32)
    ours = runner(traced(lambda *given: pool(list(given[:-2]), *given[-2:]), inputs))
    peer = runner(
        traced(
            lambda *given: [
                torchvision.ops.roi_align(given[i], given[len(maps) + i], 7, 1 / stride, 2)
                for i, stride in enumerate(STRIDES)
            ],
            [*maps, *rois],
        )
    )
    yield Workload(
        "pool inside ONNX Runtime",
        lambda: list(ours(*inputs)[0].split(list(map(len, rois)))),
        lambda: peer(*maps, *rois),
        "its own RoiAlign",
    )

    stock = stock_head(setup)
    head = _exported(RoIHead(setup.channels, CLASSES, box_head=stock.box_head, box_predictor=stock.box_predictor))
    count, sizes = (torch.tensor([value], dtype=torch.int32) for value in (setup.boxes, setup.size))
    stock_export = runner(
        traced(
            lambda *given: stock(dict(zip(NAMES, given, strict=False)), [given[-1]], [torch.tensor(setup.size)])[0],
            [*maps, boxes],
            stock,
        )
    )
    yield Workload(
        "box head in ONNX Runtime",
        lambda: head(*maps, boxes[None], count, sizes)[1][0],
        lambda: stock_export(*maps, boxes)[2],
        "torchvision's export",
    )


def sparse_masks(setup: Setup) -> Iterator[Workload]:
    """A head with a mask branch and a negligible box branch, with 5 real detections in its 100 slots against 100."""
    if setup.gpu:  # where the branch runs on every slot
        return
    head = RoIHead(setup.channels, 2, STRIDES, masks=True, box_head=BoxLayers(setup.channels * 49, 8), nms_thresh=1)
    exported = _exported(head.eval().requires_grad_(False))
    maps, proposals = list(setup.pyramid().values()), setup.random_boxes(100)[None]

    def with_detections(run: Callable[..., list[Tensor]], count: int) -> Callable[[], Tensor]:
        """The call gives 0 if there are indeed that many."""
        inputs = maps, proposals, *(torch.tensor([value], dtype=torch.int32) for value in (count, setup.size))
        return lambda: run(*inputs)[head.output_names.index("count")] / count - 1

    runs: dict[str, Runner] = {"torch": head.detect_tensors, "ONNX Runtime": lambda x, *rest: exported(*x, *rest)}
    for name, run in runs.items():
        few, many = with_detections(run, 5), with_detections(run, 100)
        yield Workload(f"mask branch in {name}, 5 detections", few, many, "itself, with 100")
