"""Runs an ONNX file in ONNX Runtime, with our op library."""

import contextlib
import functools
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import library_path
from ..._table import DOMAIN, build_info
from ...structures.arrays import DeviceArray
from ...structures.metadata import ONNX_KEY, Metadata, read_onnx
from ...upgrades import UnsupportedFormatError, rename_overloads
from ..cuda import Gpu
from .protocol import Spec

PROVIDERS = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}


class OnnxRunner:
    how_to_resize = "Export the model again with another --size, or with none"
    graphs_may_use_host = False

    def __init__(
        self, path: Path, provider: str | None, device: int | None, cuda_graphs: bool, threads: int | None
    ) -> None:
        try:
            # Its telemetry has a thread, for which a forked child would wait without end as it exits.
            if "onnxruntime" not in sys.modules:
                os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
            import onnxruntime
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("ONNX files need ONNX Runtime. Install roihead's extra `cpu` or `gpu`") from error

        has_cuda = PROVIDERS["cuda"] in onnxruntime.get_available_providers()
        if provider == "cuda" and not has_cuda:
            raise RuntimeError(
                "this ONNX Runtime has no CUDA provider. Install roihead's extra `gpu` in place of `cpu`"
            )
        wants_cuda, gpu, no_gpu = has_cuda and provider != "cpu", None, None
        providers: list[Any] = [PROVIDERS["cpu"]]
        if wants_cuda:
            if hasattr(onnxruntime, "preload_dlls"):  # CUDA and cuDNN from their wheels, since 1.21
                with contextlib.redirect_stdout(sys.stderr):
                    onnxruntime.preload_dlls()
            try:
                gpu = Gpu(device)
                options = {"device_id": str(gpu.index), "user_compute_stream": str(int(gpu.stream))}
            except (ModuleNotFoundError, RuntimeError) as error:
                no_gpu, options = error, {"device_id": str(device or 0)}
            providers.insert(0, (PROVIDERS["cuda"], options))
        with gpu.current() if gpu else contextlib.nullcontext():
            self._session = _open(onnxruntime, path, providers, threads)
        self._open_again = functools.partial(_open, onnxruntime, path, providers, threads)
        self._stream_owner = gpu  # set after the session, so that it goes after it
        self._session.disable_fallback()  # or a failed call would move the session to the CPU
        self.provider = "cuda" if self._session.get_providers()[0] == PROVIDERS["cuda"] else "cpu"
        if wants_cuda and self.provider != "cuda":
            cause = "ONNX Runtime's CUDA provider did not start: it needs an NVIDIA GPU, CUDA and cuDNN"
            if provider == "cuda":
                raise RuntimeError(f"{cause}. To do without, ask for the provider cpu")
            warnings.warn(f"{cause}. The model runs on the CPU", stacklevel=3)

        self.metadata = Metadata.from_json(self._session.get_modelmeta().custom_metadata_map.get(ONNX_KEY), path)
        self.inputs = [value.name for value in self._session.get_inputs()]
        self.outputs = [value.name for value in self._session.get_outputs()]
        shape = self._session.get_inputs()[0].shape
        self.min_shape = tuple(size if isinstance(size, int) else 1 for size in shape)
        self.max_shape = tuple(size if isinstance(size, int) else sys.maxsize for size in shape)

        self.gpu = None
        if self.provider == "cuda" and not build_info()["cuda_architectures"]:
            warnings.warn("roihead's ops run on the CPU. Put nvcc on the PATH and install roihead again", stacklevel=3)
        elif self.provider == "cuda" and no_gpu:
            warnings.warn(f"images are resized on the CPU, since otherwise {no_gpu}", stacklevel=3)
        elif self.provider == "cuda" and all(map(_has_known_size, self._session.get_outputs())):
            self.gpu = gpu
        # Another shape frees buffers and plans that a graph uses, such as the ones that a bias is spread with.
        self.max_graphs = int(cuda_graphs)
        self._without_waiting = onnxruntime.RunOptions()
        self._without_waiting.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._without_waiting.log_severity_level = 4  # a failure is raised, or else is that of a capture

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        with _failures(), self._stream_owner.current() if self._stream_owner else contextlib.nullcontext():
            return dict(zip(self.outputs, self._session.run(self.outputs, inputs), strict=True))

    def profile(self, work: Callable[[], object]) -> list[dict[str, Any]]:
        """ONNX Runtime's events during `work`, which runs in a new session."""
        with tempfile.TemporaryDirectory() as folder:
            self._session = self._open_again(profile=f"{folder}/events")
            work()
            return list(json.loads(Path(self._session.end_profiling()).read_bytes()))

    def output_specs(self, inputs: Mapping[str, Spec]) -> dict[str, Spec]:
        rows = inputs[self.inputs[0]][1][0]
        return {value.name: (_dtype_of(value), (rows, *value.shape[1:])) for value in self._session.get_outputs()}

    def bind(self, tensors: Mapping[str, DeviceArray], for_graph: bool) -> Callable[[], None]:
        binding = self._session.io_binding()
        for bind, names in ((binding.bind_input, self.inputs), (binding.bind_output, self.outputs)):
            for name, tensor in ((name, tensors[name]) for name in names):
                bind(name, "cuda", tensor.device, np.dtype(tensor.dtype).type, tensor.shape, tensor.address)

        def launch() -> None:
            with _failures():
                self._session.run_with_iobinding(binding, self._without_waiting)

        return launch


@contextlib.contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        raise RuntimeError(f"ONNX Runtime failed: {error}") from error


def _has_known_size(output: Any) -> bool:
    return bool(output.shape) and all(isinstance(size, int) for size in output.shape[1:])


def _dtype_of(value: Any) -> str:
    name: str = value.type.removeprefix("tensor(").removesuffix(")")
    return {"float": "float32", "double": "float64"}.get(name, name)


def _refuse_if_newer(path: Path) -> None:
    """A later release's file may fail to load for its ops, before its metadata is seen."""
    try:
        read_onnx(path)
    except UnsupportedFormatError:
        raise
    except (ModuleNotFoundError, ValueError):
        pass


def _without_overloads(path: Path) -> bytes | None:
    model = read_onnx(path)[0]
    return bytes(model.SerializeToString()) if rename_overloads(model) else None


def _open(onnxruntime: Any, path: Path, providers: list[Any], threads: int | None, profile: str = "") -> Any:
    options, no_library = onnxruntime.SessionOptions(), None
    options.log_severity_level = 3  # it would warn of each fp16 constant that it cannot fold on a CPU
    options.intra_op_num_threads = threads or 0
    options.enable_profiling, options.profile_file_prefix = bool(profile), profile
    if len(providers) > 1:  # or an INT8 file's biases become int32, which the CUDA provider leaves to the CPU
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    try:
        options.register_custom_ops_library(library_path("onnxruntime"))
    except FileNotFoundError as error:
        no_library = error
    source = path if str(path).isprintable() else path.read_bytes()  # ONNX Runtime takes only names in UTF-8
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 27) and no_library:
        source = _without_overloads(path) or source
    try:
        session = onnxruntime.InferenceSession(source, options, providers=providers)
    except Exception as error:
        _refuse_if_newer(path)
        if no_library and f"{DOMAIN}:" in str(error):
            raise ValueError(f"{path} has no fallback bodies, so it needs the op library. {no_library}") from error
        if "protobuf" in str(error).lower():
            raise ValueError(f"{path} is not an ONNX file, or it is cut short. Copy or export it again") from error
        raise ValueError(f"ONNX Runtime cannot load {path}: {error}") from error
    if no_library:
        warnings.warn(f"Running the file's slower fallback bodies: {no_library}", stacklevel=4)
    return session
