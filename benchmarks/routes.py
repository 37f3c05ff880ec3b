"""A whole detector by each route to deployment, from frames in the host's memory to detections with pasted masks."""

import functools
import importlib.util
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

import roihead

from .runtimes import TimedSession, predictor_around, runner, traced
from .workloads import Setup, Unavailable, Workload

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
    roihead.export.export_onnx(source, path, half=half, int8=int8)
    return path


def _export_int8(source: Any, frames: Sequence[Frame], half: bool = False) -> Path:
    folder = Path(tempfile.mkdtemp(dir=_folder().name))
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{index}.bmp")
    return export_once(source, half=half, int8=folder)


def _best_scores(scores_of: Callable[[Frame], Any], frames: Sequence[Frame]) -> list[Tensor]:
    """Returns equally many for each frame, padded with zeros."""
    results = []
    for frame in frames:
        scores = torch.from_dlpack(scores_of(frame)).float()
        results.append(torch.nn.functional.pad(scores, (0, _COMPARED_SCORES))[:_COMPARED_SCORES])
    return results


def _has_amx() -> bool:
    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("amx_bf16"))


def _torch_call(
    setup: Setup, frames: Sequence[Frame], model: Any, dtype: torch.dtype | None = None
) -> Callable[[], list[Tensor]]:
    def scores_of(frame: Frame) -> Any:
        with torch.no_grad(), torch.autocast(setup.device.type, dtype, enabled=dtype is not None):
            return model([to_floats(torch.from_numpy(frame).to(setup.device))])[0]["scores"]

    return lambda: _best_scores(scores_of, frames)


def _predictor_call(frames: Sequence[Frame], start: Callable[[], Any]) -> Callable[[], list[Tensor]]:
    predictor = functools.cache(start)
    return lambda: _best_scores(lambda frame: predictor()([frame])[0]["scores"], frames)


def _half_type(setup: Setup) -> torch.dtype | None:
    """Returns the type to autocast to on a GPU. A rehearsal stays in float32."""
    return torch.float16 if setup.device.type == "cuda" else None


def each_half_route(setup: Setup, name: str, model: Any, frames: Sequence[Frame]) -> Iterator[Workload]:
    """Yields a workload for each way to run one of our own models in fp16 on a GPU. Its peer is itself in torch."""
    workload = functools.partial(Workload, tolerance=_LOW_PRECISION_TOLERANCE, calls=len(frames))
    in_torch = _torch_call(setup, frames, model, _half_type(setup))
    in_onnxruntime = _predictor_call(frames, lambda: _in_cuda_provider(setup, model))
    engine = _predictor_call(frames, lambda: _as_engine(setup, lambda: export_once(model, half=True)))
    yield workload(f"{name} in torch, fp16", in_torch, _torch_call(setup, frames, model), "itself, in fp32")
    yield workload(f"{name} in ONNX Runtime, fp16", in_onnxruntime, in_torch, "itself in torch")
    yield workload(f"{name} as an engine, fp16", engine, in_torch, "itself in torch")


def each_route(setup: Setup, name: str, source: Any, frames: Sequence[Frame]) -> Iterator[Workload]:
    """Yields a workload for each way to run the torchvision model `source` on this machine."""
    in_torch = functools.partial(_torch_call, setup, frames)
    deployed = functools.partial(_predictor_call, frames)
    workload = functools.partial(Workload, calls=len(frames))
    ours = roihead.convert(source)
    if setup.gpu:
        half = _half_type(setup)
        yield workload(f"{name} in torch, fp16", in_torch(ours, half), in_torch(source, half), tolerance=0.05)
        in_onnxruntime = deployed(lambda: _in_cuda_provider(setup, source))
        half_engine = deployed(lambda: _as_engine(setup, lambda: export_once(source, half=True)))
        int8_engine = deployed(lambda: _as_engine(setup, lambda: _export_int8(source, frames, half=True)))
        roughly = functools.partial(workload, tolerance=_LOW_PRECISION_TOLERANCE)
        yield roughly(f"{name} in ONNX Runtime, fp16", in_onnxruntime, in_torch(source, half))
        yield roughly(f"{name} as an engine, fp16", half_engine, in_torch(source, half))
        yield roughly(f"{name} as an engine, INT8", int8_engine, half_engine, "the fp16 engine")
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
    roughly = functools.partial(beside_export, tolerance=_LOW_PRECISION_TOLERANCE)
    yield beside_export(f"{name} in ONNX Runtime", deployed(lambda: _in_cpu_provider(export_once(source))))
    yield roughly(f"{name} in ONNX Runtime, INT8", deployed(lambda: _in_cpu_provider(_export_int8(source, frames))))
    yield roughly(f"{name} in OpenVINO", deployed(lambda: _in_openvino(export_once(source))))


def _in_cpu_provider(path: Path) -> Any:
    return predictor_around(TimedSession(path).run, path)


def _in_openvino(path: Path) -> Any:
    """Returns a Predictor that runs the graph of `--standard` in OpenVINO, which picks bfloat16 if a CPU has it."""
    import onnx

    from roihead.export.graph.fallbacks import inline_fallbacks

    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    standard = path.with_name("standard.onnx")
    model = inline_fallbacks(onnx.load(path))
    onnx.save(model, standard)
    names = [value.name for value in model.graph.output]
    compiled = openvino.Core().compile_model(standard, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()})
    return predictor_around(lambda inputs: dict(zip(names, compiled(inputs).values(), strict=True)), path)


def _in_cuda_provider(setup: Setup, source: Any) -> Any:
    providers = importlib.import_module("onnxruntime").get_available_providers() if _is_installed("onnxruntime") else []
    if f"{setup.device.type.upper()}ExecutionProvider" not in providers:
        raise Unavailable("needs onnxruntime-gpu")
    try:
        roihead.library_path("onnxruntime")
    except FileNotFoundError as error:  # the fallback bodies would be timed in place of our kernels
        raise Unavailable("needs ONNX Runtime's headers, in ONNXRUNTIME_ROOT") from error
    return roihead.export.Predictor(export_once(source, half=True), device=str(setup.device), on_device=True)


def _as_engine(setup: Setup, export: Callable[[], Path]) -> Any:
    if not (_is_installed("tensorrt") or _is_installed("tensorrt_rtx")):
        raise Unavailable("needs tensorrt or tensorrt_rtx")
    if setup.device.type != "cuda":
        raise Unavailable("needs a GPU")
    path = export()
    engine = path.with_suffix(".engine")
    roihead.export.build_engine(path, engine, max_batch=1)
    return roihead.export.Predictor(engine, device=str(setup.device), on_device=True)


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
