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

from .runtimes import predictor, runner, traced
from .workloads import Setup, Workload

Frame = NDArray[np.uint8]
_COMPARED = 5  # of the best scores. Near the threshold, rounding decides which pass
_ROUGHLY = 0.2  # how far those may move in 8 bits or in bfloat16


def floats(frame: Tensor) -> Tensor:
    return frame.permute(2, 0, 1) / 255


@functools.cache
def _folder() -> Any:
    return tempfile.TemporaryDirectory()


@functools.cache
def exported(stock: Any, half: bool = False, int8: Path | None = None) -> Path:
    path = Path(tempfile.mkdtemp(dir=_folder().name), "model.onnx")
    roihead.export.export_onnx(roihead.convert(stock), path, half=half, int8=int8)
    return path


def _quantised(stock: Any, frames: Sequence[Frame]) -> Path:
    folder = Path(tempfile.mkdtemp(dir=_folder().name))
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{index}.bmp")
    return exported(stock, int8=folder)


def each_route(setup: Setup, name: str, stock: Any, frames: Sequence[Frame]) -> Iterator[Workload]:
    def each(scores_of: Callable[[Frame], Any]) -> Callable[[], list[Tensor]]:
        padded = functools.partial(torch.nn.functional.pad, pad=(0, _COMPARED))
        return lambda: [padded(torch.from_dlpack(scores_of(frame)).float())[:_COMPARED] for frame in frames]

    def in_torch(model: Any, dtype: torch.dtype | None = None) -> Callable[[], list[Tensor]]:
        def scores_of(frame: Frame) -> Any:
            with torch.no_grad(), torch.autocast(setup.device.type, dtype, enabled=dtype is not None):
                return model([floats(torch.from_numpy(frame).to(setup.device))])[0]["scores"]

        return each(scores_of)

    def deployed(detect: Any) -> Callable[[], list[Tensor]]:
        return each(lambda frame: detect([frame])[0]["scores"])

    compared, ours = functools.partial(Workload, calls=len(frames)), roihead.convert(stock)
    if setup.gpu:
        half = torch.float16 if setup.device.type == "cuda" else None
        yield compared(f"{name} in torch, fp16", in_torch(ours, half), in_torch(stock, half), tolerance=0.05)
        for route, detect in _on_the_gpu(setup, stock, frames):
            yield compared(f"{name} in {route}", deployed(detect), in_torch(stock, half), tolerance=_ROUGHLY)
        return
    yield compared(f"{name} in torch", in_torch(ours), in_torch(stock))
    if torch.cpu.get_capabilities().get("amx_bf16") if hasattr(torch.cpu, "get_capabilities") else False:
        yield compared(f"{name} in torch, bf16", in_torch(ours, torch.bfloat16), in_torch(stock), tolerance=_ROUGHLY)
    run = runner(traced(lambda frame: stock([floats(frame)]), [torch.from_numpy(frames[0])], stock))
    beside = functools.partial(
        compared, peer=each(lambda frame: run(torch.from_numpy(frame))[2]), peer_name="torchvision's export"
    )
    yield beside(f"{name} in ONNX Runtime", deployed(predictor(exported(stock))[0]))
    yield beside(f"{name} in ONNX Runtime, INT8", deployed(predictor(_quantised(stock, frames))[0]), tolerance=_ROUGHLY)
    if _has("openvino"):
        yield beside(f"{name} in OpenVINO", deployed(_in_openvino(exported(stock))), tolerance=_ROUGHLY)


def _in_openvino(path: Path) -> Any:
    """Predictor's own steps, around the graph that `--standard` writes. OpenVINO picks bfloat16 where a CPU has it."""
    from roihead.export.graph.fallbacks import inline_fallbacks

    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    onnx.save(inline_fallbacks(onnx.load(path)), standard := path.with_name("standard.onnx"))
    compiled = openvino.Core().compile_model(standard, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()})
    detect, session = predictor(path)
    vars(session)["run"] = lambda _, feed: list(compiled(feed).values())
    return detect


def _on_the_gpu(setup: Setup, stock: Any, frames: Sequence[Frame]) -> Iterator[tuple[str, Any]]:
    """A Predictor in each runtime that is installed."""
    start = functools.partial(roihead.export.Predictor, device=str(setup.device), on_device=True)
    providers = importlib.import_module("onnxruntime").get_available_providers() if _has("onnxruntime") else []
    if f"{setup.device.type.upper()}ExecutionProvider" in providers:
        yield "ONNX Runtime, fp16", start(exported(stock, half=True))
    else:
        print("No workload in ONNX Runtime: install onnxruntime-gpu", file=sys.stderr)
    if setup.device.type == "cuda" and (_has("tensorrt") or _has("tensorrt_rtx")):
        for precision, path in (("fp16", exported(stock, half=True)), ("INT8", _quantised(stock, frames))):
            roihead.export.build_engine(path, engine := path.with_suffix(".engine"), max_batch=1)
            yield f"{'TensorRT' if _has('tensorrt') else 'TensorRT-RTX'}, {precision}", start(engine)
    else:
        print("No workload in an engine: install TensorRT or TensorRT-RTX", file=sys.stderr)


def _has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
