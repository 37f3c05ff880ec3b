"""Runs functions under the null CUDA runtime, with ONNX Runtime's real CUDA provider and the emulated kernels.

They run in a process of their own, without torch. tests/null_cuda/runtime.cpp says what is real there.
"""

import contextlib
import ctypes
import functools
import gc
import importlib.util
import inspect
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

BUILD = Path(__file__).parents[2] / "build"
COUNTED = (
    "uploads",
    "downloads",
    "pageable copies",
    "allocations",
    "frees",
    "syncs",
    "device syncs",
    "cuDNN plans",
    "host calls",
    "captures",
    "replays",
)


def call(function, *arguments):
    """Calls a module's function under the null runtime, with the arguments as text."""
    import pytest

    runtime = BUILD / "null-cuda/libcuda.so.1"
    site = BUILD / "emulated/site"
    if not (runtime.exists() and (site / "lib/libroihead_onnxruntime.so").exists()):
        pytest.skip("needs `make null-cuda`, with nvcc and GCC on x86-64")
    wheels = Path(next(iter(importlib.util.find_spec("nvidia").submodule_search_locations)))
    script = f"""
import sys, runpy
sys.path[:0] = [{str(runtime.parent / "site")!r}, {str(Path(__file__).parents[1])!r}]
sys.modules["torch"] = None
import roihead
roihead.__path__ = [{str(site)!r}, *roihead.__path__]
function = runpy.run_path({function.__code__.co_filename!r})[{function.__name__!r}]
getattr(function, "__wrapped__", function)(*sys.argv[1:])
from support.null_cuda import assert_no_faults
assert_no_faults()
"""
    environment = {
        "LD_PRELOAD": f"{_compiler_library('libasan.so')} {_compiler_library('libstdc++.so')} {runtime}",
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, [runtime.parent, *wheels.glob("*/lib")])),
        # The guards within a workspace would outlive it in ONNX Runtime's arena.
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:allow_user_poisoning=0",
    }
    command = [sys.executable, "-c", script, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as cache_folder:
        environment["XDG_CACHE_HOME"] = cache_folder
        result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr


def under_null_cuda(test):
    """Makes a test run under the null runtime. Its file must not import torch, and its arguments arrive as text."""

    @functools.wraps(test)
    def start(**arguments):
        call(test, *(arguments[name] for name in inspect.signature(test).parameters))

    return start


@functools.cache
def _compiler_library(library):
    return subprocess.check_output([os.environ.get("CXX", "g++"), f"-print-file-name={library}"], text=True).strip()


def count(event):
    """Returns the runtime's counter of this name."""
    function = ctypes.CDLL("libcuda.so.1").null_cuda_count
    function.restype = ctypes.c_long
    return function(event.encode())


def assert_no_faults():
    """Releases what is left, and checks that no memory was freed too early and no destroyed stream was used."""
    gc.collect()
    assert count("faults") == 0


@contextlib.contextmanager
def during_captures(action):
    """Calls `action` in the capturing thread, just after each capture of a CUDA graph has begun."""
    set_callback = ctypes.CDLL("libcuda.so.1").null_cuda_on_capture
    callback = ctypes.CFUNCTYPE(None)(action)
    set_callback(callback)
    try:
        yield
    finally:
        set_callback(None)


def synchronise_device():
    """Waits for the GPU, as `torch.cuda.synchronize()` does. Returns CUDA's status, which is 900 during a capture."""
    return ctypes.CDLL("libcuda.so.1").cudaDeviceSynchronize()


@contextlib.contextmanager
def counting():
    """Yields a dict, which afterwards has how often each of COUNTED happened, if at all."""
    before = {event: count(event) for event in COUNTED}
    calls = {}
    yield calls
    for event in COUNTED:
        if count(event) != before[event]:
            calls[event] = count(event) - before[event]


def assert_stays_on_the_gpu(*onnx_paths):
    call(check_placements, *onnx_paths)


def check_placements(*paths):
    for path in paths:
        check_placement(path)


def check_placement(path):
    """Checks that no node on the CPU touches data, that nothing is copied mid-graph, and that a call is one graph."""
    import onnx
    import onnxruntime

    import roihead

    os.environ["NULL_CUDA_IDLE"] = "1"
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.register_custom_ops_library(roihead.library_path("onnxruntime"))
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # as the docs say for INT8
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/optimised.onnx"
        session = onnxruntime.InferenceSession(path, options, providers=["CUDAExecutionProvider"])
        graph = onnx.load(options.optimized_model_filepath).graph
    producers = {name: node.op_type for node in graph.node for name in node.output}
    copies = [f"{node.op_type} of {producers.get(node.input[0])}" for node in graph.node if "Memcpy" in node.op_type]
    data = {value.name for value in graph.input}
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and data.intersection(node.input):
            data.update(node.output)
    data_nodes = {node.name for node in graph.node if data.intersection(node.output)}
    parts = session.get_provider_graph_assignment_info()
    on_cpu = [node for part in parts if part.ep_name != "CUDAExecutionProvider" for node in part.get_nodes()]
    assert {part.ep_name for part in parts} >= {"CUDAExecutionProvider"}
    data_nodes_on_cpu = [node.op_type for node in on_cpu if node.name in data_nodes]
    assert not data_nodes_on_cpu, f"on the CPU: {data_nodes_on_cpu}"
    assert not copies, f"copies in mid-graph: {copies}"

    options.optimized_model_filepath = ""
    providers = [("CUDAExecutionProvider", {"enable_cuda_graph": "1"})]
    accepted = onnxruntime.InferenceSession(path, options, providers=providers, enable_fallback=False)
    assert accepted.get_providers()[0] == "CUDAExecutionProvider"

    first_input = session.get_inputs()[0]
    if first_input.name in ("images", "frames"):  # and not a bare head, which Predictor does not run
        _check_one_graph_per_call(path, first_input.shape)


def _check_one_graph_per_call(path, input_shape):
    from roihead.export import Predictor

    predictor = Predictor(path, masks="unpasted", provider="cuda")
    has_fixed_frames = "frames" in predictor.inputs and isinstance(input_shape[1], int)
    height, width = input_shape[1:3] if has_fixed_frames else (40, 60)
    arguments = [[np.zeros((height, width, predictor.metadata.channels), np.uint8)]]
    uploads = 1 + len({"score_threshold", "iou_threshold"} & set(predictor.inputs))  # each call may have its own
    if "proposals" in predictor.inputs:
        arguments.append([np.ones((2, 4))])
        uploads += 2  # the proposals and their count
    for _ in range(3):
        with counting() as calls:
            predictor(*arguments)
    assert calls == {"uploads": uploads, "replays": 1, "downloads": 1, "syncs": 1}, calls
