"""A whole detector by each route to deployment, from frames in the host's memory to detections with pasted masks."""

import functools
import importlib.util
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

import roihead

from .runtimes import runner, timed_predictor, traced
from .workloads import Setup, Workload

Frame = NDArray[np.uint8]
_COMPARED_SCORES = 5  # the best ones. Near the threshold, rounding decides which pass
_LOW_PRECISION_TOLERANCE = 0.2  # how far those may move in 8 bits or in bfloat16


def to_floats(frame: Tensor) -> Tensor:
    return frame.permute(2, 0, 1) / 255


@functools.cache
def _folder() -> Any:
    return tempfile.TemporaryDirectory()


@functools.cache
def export_once(source: Any, half: bool = False, int8: Path | None = None) -> Path:
    path = Path(tempfile.mkdtemp(dir=_folder().name), "model.onnx")
    roihead.export.export_onnx(roihead.convert(source), path, half=half, int8=int8)
    return path


def _export_int8(source: Any, frames: Sequence[Frame]) -> Path:
    folder = Path(tempfile.mkdtemp(dir=_folder().name))
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{index}.bmp")
    return export_once(source, int8=folder)


def _best_scores(scores_of: Callable[[Frame], Any], frames: Sequence[Frame]) -> list[Tensor]:
    """Returns equally many for each frame, padded with zeros."""
    results = []
    for frame in frames:
        scores = torch.from_dlpack(scores_of(frame)).float()
        results.append(torch.nn.functional.pad(scores, (0, _COMPARED_SCORES))[:_COMPARED_SCORES])
    return results


def _has_amx() -> bool:
    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("amx_bf16"))


def each_route(setup: Setup, name: str, source: Any, frames: Sequence[Frame]) -> Iterator[Workload]:
    """Yields a workload for each way to run the torchvision model `source` on this machine."""

    def in_torch(model: Any, dtype: torch.dtype | None = None) -> Callable[[], list[Tensor]]:
        def scores_of(frame: Frame) -> Any:
            with torch.no_grad(), torch.autocast(setup.device.type, dtype, enabled=dtype is not None):
                return model([to_floats(torch.from_numpy(frame).to(setup.device))])[0]["scores"]

        return lambda: _best_scores(scores_of, frames)

    def deployed(detect: Any) -> Callable[[], list[Tensor]]:
        return lambda: _best_scores(lambda frame: detect([frame])[0]["scores"], frames)

    workload = functools.partial(Workload, calls=len(frames))
    ours = roihead.convert(source)
    if setup.gpu:
        half = torch.float16 if setup.device.type == "cuda" else None
        yield workload(f"{name} in torch, fp16", in_torch(ours, half), in_torch(source, half), tolerance=0.05)
        for route, detect in _on_the_gpu(setup, source, frames):
            yield workload(
                f"{name} in {route}", deployed(detect), in_torch(source, half), tolerance=_LOW_PRECISION_TOLERANCE
            )
        return
    yield workload(f"{name} in torch", in_torch(ours), in_torch(source))
    if _has_amx():
        yield workload(
            f"{name} in torch, bf16",
            in_torch(ours, torch.bfloat16),
            in_torch(source),
            tolerance=_LOW_PRECISION_TOLERANCE,
        )

    run_peer = runner(traced(lambda frame: source([to_floats(frame)]), [torch.from_numpy(frames[0])], source))

    def peer() -> list[Tensor]:
        return _best_scores(lambda frame: run_peer(torch.from_numpy(frame))[2], frames)

    beside_export = functools.partial(workload, peer=peer, peer_name="torchvision's export")
    detect, _ = timed_predictor(export_once(source))
    yield beside_export(f"{name} in ONNX Runtime", deployed(detect))
    detect, _ = timed_predictor(_export_int8(source, frames))
    yield beside_export(f"{name} in ONNX Runtime, INT8", deployed(detect), tolerance=_LOW_PRECISION_TOLERANCE)
    if _is_installed("openvino"):
        yield beside_export(
            f"{name} in OpenVINO", deployed(_in_openvino(export_once(source))), tolerance=_LOW_PRECISION_TOLERANCE
        )


def _in_openvino(path: Path) -> Any:
    """Returns a Predictor that runs the graph of `--standard` in OpenVINO, which picks bfloat16 if a CPU has it."""
    from roihead.export.graph.fallbacks import inline_fallbacks

    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    standard = path.with_name("standard.onnx")
    onnx.save(inline_fallbacks(onnx.load(path)), standard)
    compiled = openvino.Core().compile_model(standard, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()})
    detect, session = timed_predictor(path)
    vars(session)["run"] = lambda _, feed: list(compiled(feed).values())
    return detect


def _on_the_gpu(setup: Setup, source: Any, frames: Sequence[Frame]) -> Iterator[tuple[str, Any]]:
    """Yields a Predictor in each runtime that is installed."""
    start = functools.partial(roihead.export.Predictor, device=str(setup.device), on_device=True)
    providers = importlib.import_module("onnxruntime").get_available_providers() if _is_installed("onnxruntime") else []
    if f"{setup.device.type.upper()}ExecutionProvider" in providers:
        yield "ONNX Runtime, fp16", start(export_once(source, half=True))
    else:
        print("No workload in ONNX Runtime: install onnxruntime-gpu", file=sys.stderr)
    if setup.device.type == "cuda" and (_is_installed("tensorrt") or _is_installed("tensorrt_rtx")):
        for precision, path in (("fp16", export_once(source, half=True)), ("INT8", _export_int8(source, frames))):
            engine = path.with_suffix(".engine")
            roihead.export.build_engine(path, engine, max_batch=1)
            yield f"{'TensorRT' if _is_installed('tensorrt') else 'TensorRT-RTX'}, {precision}", start(engine)
    else:
        print("No workload in an engine: install TensorRT or TensorRT-RTX", file=sys.stderr)


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
