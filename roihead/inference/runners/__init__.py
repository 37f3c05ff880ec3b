"""One runner for each runtime. To add one, write its class and list it in `RUNNERS`."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..._files import require_file
from ...structures.metadata import is_engine
from .engine import EngineRunner
from .onnx import OnnxRunner
from .protocol import Runner

_TORCH_SIGNATURES = (b"PK\x03\x04", b"\x80\x02")  # a zip archive, and the older pickle


@dataclass(frozen=True)
class RunnerOptions:
    provider: str | None  # "cuda" or "cpu", or None for the best that starts
    gpu_index: int | None
    cuda_graphs: bool
    threads: int | None


def _open_onnx(path: Path, options: RunnerOptions) -> Runner:
    return OnnxRunner(path, options.provider, options.gpu_index, options.cuda_graphs, options.threads)


def _open_engine(path: Path, options: RunnerOptions) -> Runner:
    if options.provider == "cpu":
        raise ValueError(f"{path} is an engine, which runs only on a GPU. Use the ONNX file")
    return EngineRunner(path, options.gpu_index, options.cuda_graphs)


def _open_aoti(path: Path, options: RunnerOptions) -> Runner:
    from .aoti import AotiRunner  # the only runner that needs torch

    return AotiRunner(path, options.provider, options.gpu_index, options.threads)


RUNNERS: dict[str, Callable[[Path, RunnerOptions], Runner]] = {
    ".onnx": _open_onnx,
    ".engine": _open_engine,
    ".pt2": _open_aoti,
}


def _is_torch_file(path: Path) -> bool:
    """Tells whether a file begins as those of `torch.save` do, or is named as safetensors are."""
    with path.open("rb") as file:
        return file.read(4).startswith(_TORCH_SIGNATURES) or path.suffix.lower() == ".safetensors"


def open_runner(path: Path, options: RunnerOptions) -> Runner:
    """Opens a file with the runner for its suffix.

    `is_engine` also recognises engines with other suffixes. A file with an unknown suffix is opened as ONNX.
    """
    if require_file(path).suffix.lower() != ".pt2" and _is_torch_file(path):
        raise ValueError(
            f"{path} is a checkpoint or another file of torch's, and not an exported model. Export it first: "
            f"roihead export {shlex.quote(str(path))} -o model.onnx"
        )
    suffix = ".engine" if is_engine(path) else path.suffix.lower()
    return RUNNERS.get(suffix, _open_onnx)(path, options)
