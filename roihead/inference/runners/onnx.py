"""Runs an ONNX file in ONNX Runtime.

The op library is the shared library that gives ONNX Runtime roihead's compiled ops. A file may also hold fallback
bodies: slower definitions of those ops in standard ONNX nodes, which run where the library is missing.
"""

import contextlib
import functools
import json
import os
import sys
import tempfile
import time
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
from ..cuda import Gpu, capture_lock
from ..journal import file_stamp
from ..parts import find_parts, name_nodes, trace_parts
from ..user_warnings import warn_user
from .protocol import Graphs, LayerTime, NoProfilerError, Profile, Spec

PROVIDERS = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}

# An older ONNX Runtime cannot run a file in which several fallback bodies (overloads) share one op's name.
_FIRST_VERSION_WITH_OVERLOADS = (1, 27)
# ONNX Runtime's log levels.
_LOG_ERRORS = 3
_LOG_FATAL_ERRORS = 4
# The default, "EXHAUSTIVE", times nothing since ONNX Runtime 1.20. It asks cuDNN's heuristic B for each convolution at
# each new shape, which takes 10 to 100 times as long as heuristic A. "DEFAULT" would pick slow fallback kernels.
#
# `prefer_nhwc` stays off. With it, the provider reorders the sizes of an FPN's Resize on the GPU and copies them back
# in mid-graph, which rules out a CUDA graph. It also transposes every map back to NCHW for roihead's ops.
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC"}
# A further session holds its own weights and activations, so it is opened only while this share of the GPU is free.
_MIN_FREE_SHARE_FOR_A_SESSION = 0.5
_MAX_PROFILE_EVENTS = 1_000_000  # ONNX Runtime drops any later ones
_NODE_EVENT = "_kernel_time"  # follows a node's name in a profile


class OnnxRunner:
    """Runs an ONNX file. It is a `GpuRunner` if its `gpu` is set, and otherwise a `HostRunner`.

    Attributes:
        _stream_owner: the GPU whose stream was given to the session, or None if the session was given no stream.
        gpu: the same object as `_stream_owner` if the inputs and outputs can stay in the GPU's memory. Otherwise it is
            None, and `run` takes NumPy arrays, though the session itself may still compute on the GPU.
    """

    how_to_resize = "Export the model again with another --size, or with none"
    # ONNX Runtime may reuse or free its buffers on the host, so a CUDA graph that uses them is not safe to replay.
    cuda_graphs_may_use_host = False

    def __init__(
        self, path: Path, provider: str | None, device: int | None, cuda_graphs: bool, threads: int | None
    ) -> None:
        onnxruntime = _import_onnxruntime()
        has_cuda = PROVIDERS["cuda"] in onnxruntime.get_available_providers()
        if provider == "cuda" and not has_cuda:
            raise RuntimeError(
                "this ONNX Runtime has no CUDA provider. Install roihead's extra `gpu` in place of `cpu`"
            )
        wants_cuda = has_cuda and provider != "cpu"
        stream_owner = None
        gpu_error = None
        providers: list[Any] = [PROVIDERS["cpu"]]
        if wants_cuda:
            _preload_cuda_libraries(onnxruntime)
            try:
                stream_owner = Gpu(device)
                cuda_options = {
                    "device_id": str(stream_owner.index),
                    "user_compute_stream": str(int(stream_owner.stream)),
                }
            except (ModuleNotFoundError, RuntimeError) as error:  # the provider may still start, on its own stream
                gpu_error = error
                cuda_options = {"device_id": str(device or 0)}
            providers.insert(0, (PROVIDERS["cuda"], _CUDA_OPTIONS | cuda_options))

        self._path = path.absolute()
        self._stamp = file_stamp(path)
        self._open_session = functools.partial(_open_session, onnxruntime, providers)
        self._threads = threads
        with _make_current(stream_owner):
            self._session = self._open_session(path, threads)
        # This attribute is set after `_session`, so that Python releases the session before the session's stream.
        self._stream_owner = stream_owner
        self.provider = "cuda" if self._session.get_providers()[0] == PROVIDERS["cuda"] else "cpu"
        if wants_cuda and self.provider != "cuda":
            cause = "ONNX Runtime's CUDA provider did not start: it needs an NVIDIA GPU, CUDA and cuDNN"
            if provider == "cuda":
                raise RuntimeError(f"{cause}. To do without, ask for the provider cpu")
            warn_user(f"{cause}. The model runs on the CPU")

        self.metadata = Metadata.from_json(self._session.get_modelmeta().custom_metadata_map.get(ONNX_KEY), path)
        self.inputs = [value.name for value in self._session.get_inputs()]
        self.outputs = [value.name for value in self._session.get_outputs()]
        shape = self._session.get_inputs()[0].shape
        self.min_shape = tuple(size if isinstance(size, int) else 1 for size in shape)
        self.max_shape = tuple(size if isinstance(size, int) else sys.maxsize for size in shape)

        self.gpu = stream_owner if self.provider == "cuda" and self._can_bind_gpu_memory(gpu_error) else None
        self.graphs: Graphs = "caller" if cuda_graphs else "none"
        self._async_options = onnxruntime.RunOptions()
        self._async_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        # A failed launch need not be logged. It is either raised, or part of a graph capture that is allowed to fail.
        self._async_options.log_severity_level = _LOG_FATAL_ERRORS

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Runs the model on arrays in the host's memory."""
        with _as_runtime_error(), _make_current(self._stream_owner):
            return dict(zip(self.outputs, self._session.run(self.outputs, inputs), strict=True))

    def profile(self, work: Callable[[], object]) -> Profile:
        """Times the nodes in a session that profiles, which serves this runner until `work` has run twice."""
        if self.provider != "cpu":
            raise NoProfilerError(
                "On a GPU, ONNX Runtime times the launches of its nodes and not their work. For the parts' shares, "
                "time an engine or give --provider cpu."
            )
        model, _ = read_onnx(self._path)
        name_nodes(model.graph)
        usual_session = self._session
        with tempfile.TemporaryDirectory() as folder:
            named_copy = Path(folder, "model.onnx")
            named_copy.write_bytes(model.SerializeToString())
            self._session = self._open_session(named_copy, self._threads, profile_prefix=f"{folder}/events")
            try:
                work()
                start = time.perf_counter()
                work()
                seconds = time.perf_counter() - start
                events = json.loads(Path(self._session.end_profiling()).read_bytes())
            finally:
                self._session = usual_session
        if len(events) >= _MAX_PROFILE_EVENTS:
            raise NoProfilerError("This file's loops run more nodes than ONNX Runtime's profiler can record.")
        return _read_profile(events, find_parts(model.graph), seconds)

    def output_specs(self, inputs: Mapping[str, Spec]) -> dict[str, Spec]:
        """Returns the dtype and shape of each output, for inputs of these shapes."""
        _, image_shape = inputs[self.inputs[0]]
        batch_size = image_shape[0]
        return {
            value.name: (_dtype_name(value), (batch_size, *value.shape[1:])) for value in self._session.get_outputs()
        }

    def bind(self, tensors: Mapping[str, DeviceArray]) -> Callable[[], None]:
        """Returns a function that launches the model on these inputs and outputs.

        When a session runs another shape, it frees things that a CUDA graph of this one uses: buffers, and the kernel
        setups that it cached, such as for adding a bias.
        """
        return _Launch(self._session, tensors, self._async_options, self._stream_owner)

    def bind_new_context(self, tensors: Mapping[str, DeviceArray]) -> Callable[[], None] | None:
        """Does what `bind` does in a new session. Returns None if memory is short, or the file has been changed."""
        assert self.gpu is not None
        if self.gpu.free_share() < _MIN_FREE_SHARE_FOR_A_SESSION or file_stamp(self._path) != self._stamp:
            return None
        try:
            session = self._open_session(self._path, threads=1)  # the CPU only works out shapes, and needs no pool
        except (ValueError, OSError):
            return None
        if session.get_providers()[0] != PROVIDERS["cuda"] or file_stamp(self._path) != self._stamp:
            return None
        return _Launch(session, tensors, self._async_options, self._stream_owner)

    def _can_bind_gpu_memory(self, gpu_error: Exception | None) -> bool:
        """Returns whether inputs and outputs can stay on the GPU. Warns if the install is what prevents that."""
        if not build_info()["cuda_architectures"]:
            warn_user("roihead's ops run on the CPU. Put nvcc on the PATH and install roihead again")
            return False
        if gpu_error:
            warn_user(f"images are resized on the CPU, because resizing on the GPU cannot start: {gpu_error}")
            return False
        return all(_has_known_size(output) for output in self._session.get_outputs())


class _Launch:
    """Launches a session on bound inputs and outputs in the GPU's memory."""

    def __init__(
        self, session: Any, tensors: Mapping[str, DeviceArray], run_options: Any, stream_owner: Gpu | None
    ) -> None:
        # Python releases these in order: the binding before its session, and the session before its stream.
        self._binding = session.io_binding()
        self._session = session
        self._stream_owner = stream_owner
        self._run_options = run_options
        ports = (session.get_inputs(), self._binding.bind_input), (session.get_outputs(), self._binding.bind_output)
        for values, bind in ports:
            for value in values:
                tensor = tensors[value.name]
                bind(value.name, "cuda", tensor.device, np.dtype(tensor.dtype).type, tensor.shape, tensor.address)

    def __call__(self) -> None:
        with _as_runtime_error():
            self._session.run_with_iobinding(self._binding, self._run_options)


def _read_profile(events: list[dict[str, Any]], parts: Mapping[str, str], seconds: float) -> Profile:
    """Reads the second half of the runs, which took `seconds` with the work around them.

    An event's `ts` is its start and `dur` is its duration, both in microseconds.
    """
    runs = [event for event in events if event["name"] == "model_run"]
    timed_runs = runs[len(runs) // 2 :]
    nodes = [event for event in events if event["name"].endswith(_NODE_EVENT) and event["ts"] >= timed_runs[0]["ts"]]
    layers = []
    last_end = 0
    for node in sorted(nodes, key=lambda node: node["ts"]):
        end = node["ts"] + node["dur"]
        if end > last_end:  # otherwise it ran within a loop or a branch, whose time includes it
            layers.append(LayerTime(trace_parts(node["name"].removesuffix(_NODE_EVENT), parts), node["dur"] / 1e6))
            last_end = end
    return Profile(layers, seconds - sum(run["dur"] for run in timed_runs) / 1e6)


def _import_onnxruntime() -> Any:
    # ONNX Runtime's telemetry has a thread, for which a forked child would wait forever as it exits.
    if "onnxruntime" not in sys.modules:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("ONNX files need ONNX Runtime. Install roihead's extra `cpu` or `gpu`") from error
    return onnxruntime


def _preload_cuda_libraries(onnxruntime: Any) -> None:
    """Loads CUDA and cuDNN from their wheels, which ONNX Runtime can do since 1.21."""
    if hasattr(onnxruntime, "preload_dlls"):
        with contextlib.redirect_stdout(sys.stderr):
            onnxruntime.preload_dlls()


def _make_current(gpu: Gpu | None) -> contextlib.AbstractContextManager[None]:
    return gpu.current() if gpu else contextlib.nullcontext()


@contextlib.contextmanager
def _as_runtime_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        raise RuntimeError(f"ONNX Runtime failed: {error}") from error


def _has_known_size(output: Any) -> bool:
    """Returns whether every axis of an output, other than the batch, is fixed."""
    return bool(output.shape) and all(isinstance(size, int) for size in output.shape[1:])


def _dtype_name(value: Any) -> str:
    """Returns NumPy's name for the type of an input or an output."""
    name: str = value.type.removeprefix("tensor(").removesuffix(")")
    return {"float": "float32", "double": "float64"}.get(name, name)


def _open_session(
    onnxruntime: Any, providers: list[Any], path: Path, threads: int | None, profile_prefix: str = ""
) -> Any:
    """Opens the file with the op library, or with its fallback bodies if the library was not built."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ERRORS  # it would warn of each fp16 constant that it cannot fold on a CPU
    options.intra_op_num_threads = threads or 0  # 0 is ONNX Runtime's default
    options.enable_profiling = bool(profile_prefix)
    options.profile_file_prefix = profile_prefix
    if providers != [PROVIDERS["cpu"]]:
        # Otherwise an INT8 file's biases become int32, which the CUDA provider leaves to the CPU.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    library_error = None
    try:
        options.register_custom_ops_library(library_path("onnxruntime"))
    except FileNotFoundError as error:
        library_error = error

    source = _session_source(onnxruntime, path, uses_fallbacks=library_error is not None)
    try:
        # The CUDA provider waits for the whole GPU when it starts.
        with contextlib.nullcontext() if providers == [PROVIDERS["cpu"]] else capture_lock:
            session = onnxruntime.InferenceSession(source, options, providers=providers)
    except Exception as error:
        _refuse_newer_format(path)
        if library_error and f"{DOMAIN}:" in str(error):
            raise ValueError(f"{path} has no fallback bodies, so it needs the op library. {library_error}") from error
        if "protobuf" in str(error).lower():
            raise ValueError(f"{path} is not an ONNX file, or it is cut short. Copy or export it again") from error
        raise ValueError(f"ONNX Runtime cannot load {path}: {error}") from error
    # By default, ONNX Runtime moves a session to the CPU after a failed call. This "fallback" is ONNX Runtime's own,
    # and has nothing to do with fallback bodies.
    session.disable_fallback()
    if library_error:
        warn_user(f"Running the file's slower fallback bodies: {library_error}")
    return session


def _session_source(onnxruntime: Any, path: Path, uses_fallbacks: bool) -> Path | bytes:
    """Returns the path if this ONNX Runtime can open the file as it is, and otherwise bytes that it can open."""
    major, minor = onnxruntime.__version__.split(".")[:2]
    if uses_fallbacks and (int(major), int(minor)) < _FIRST_VERSION_WITH_OVERLOADS:
        model, _ = read_onnx(path)
        if rename_overloads(model):
            return bytes(model.SerializeToString())
    # ONNX Runtime takes only paths that are valid UTF-8. Python represents the other bytes of a path as surrogates,
    # which are not printable. A valid path that is not printable is read as bytes too, which does no harm.
    return path if str(path).isprintable() else path.read_bytes()


def _refuse_newer_format(path: Path) -> None:
    """Raises if a later release of roihead wrote the file.

    Such a file may fail to load because of an unknown op, and its format explains that better than ONNX Runtime does.
    """
    try:
        read_onnx(path)
    except UnsupportedFormatError:
        raise
    except (ModuleNotFoundError, ValueError):
        pass
