"""ONNX Runtime's CUDA provider and TensorRT's engines, against torch. Each runtime can be waived by name."""

import contextlib
import importlib.util

import pytest
import torch
from support import cases, op_inputs, rehearsal
from support.commands import assert_succeeded, python, require_builder, roihead
from support.compare import share_matched
from support.models import random_images, tiny_detector

pytestmark = pytest.mark.not_emulated


def require(runtime, device, pytestconfig):
    if runtime in pytestconfig.getoption("waive"):
        pytest.skip(f"{runtime} is waived")
    how = f"Install it, or waive it: make test-gpu WAIVE={runtime}"
    if not importlib.util.find_spec(runtime):
        pytest.skip(f"{runtime} is not installed. {how}")
    needs_provider = runtime == "onnxruntime" and device.type == "cuda"
    if needs_provider and "CUDAExecutionProvider" not in importlib.import_module(runtime).get_available_providers():
        pytest.skip(f"onnxruntime-gpu is not installed. {how}")


def assert_finds_what_torch_does(detect):
    """A GPU's convolutions round differently, in TF32 by default, so a few near-ties may change."""
    for sizes in ([(96, 96)], [(50, 300), (427, 640), (131, 77)], [(40, 60)] * 4):
        images = random_images(*sizes)
        with torch.no_grad():
            expected = tiny_detector()(images)
        for ours, theirs in zip(detect(images), expected, strict=True):
            assert share_matched(ours["boxes"], theirs["boxes"], 0.5, ours["labels"], theirs["labels"]) >= 0.8


@pytest.mark.parametrize("runtime", ["onnxruntime"])
def test_each_case_in_the_cuda_provider(runtime, device, pytestconfig):
    require(runtime, device, pytestconfig)
    from support.onnx_models import one_node_model, run_session, session

    from roihead._table import deployable_ops

    providers = ["CUDAExecutionProvider" if device.type == "cuda" else "CPUExecutionProvider"]
    for op in deployable_ops():
        for case in op_inputs.CASES[op.name][1]:
            given = cases.as_deployed(op.name, cases.arguments(op.name, case))
            tensors, values = cases.split(op.name, given)
            loaded = session(one_node_model(op.name, tensors, values), True, providers)
            assert loaded.get_providers()[0] == providers[0]
            cases.assert_agree(run_session(loaded, tensors), cases.run(op.name, given, device))


@pytest.mark.parametrize("runtime", ["onnxruntime"])
def test_a_detector_in_the_cuda_provider(runtime, device, pytestconfig, request):
    require(runtime, device, pytestconfig)
    from roihead.export import Predictor

    predictor = Predictor(request.getfixturevalue("tiny_onnx"))
    assert predictor._runner._session.get_providers()[0] == f"{device.type.upper()}ExecutionProvider"
    assert_finds_what_torch_does(predictor)


def check_engine(runtime, plugins, engine, onnx_path, rehearse):
    from roihead.export import Predictor, load_tensorrt
    from support.onnx_models import session

    trt = load_tensorrt(runtime, plugins)
    profile = [(1, 3, 32, 32), (1, 3, 96, 160), (4, 3, 160, 160)]
    with (
        rehearsal.engine_of(trt, session(onnx_path, True), profile) if rehearse == "True" else contextlib.nullcontext()
    ):
        predictor = Predictor(engine)
        assert_finds_what_torch_does(predictor)
        assert len(predictor(random_images(*[(50, 50)] * 9))) == 9  # more than the profile's batch


@pytest.mark.parametrize("plugins", ["cpp", "python"])
@pytest.mark.parametrize("runtime", ["tensorrt", "tensorrt_rtx"])
def test_a_detector_as_an_engine(runtime, plugins, device, pytestconfig, request, tmp_path):
    require(runtime, device, pytestconfig)
    rehearse = device.type != "cuda"
    if rehearse and runtime == "tensorrt":
        pytest.skip("TensorRT builds only with a GPU")
    require_builder(plugins, runtime)
    onnx_path, engine = request.getfixturevalue("tiny_onnx"), tmp_path / "m.engine"
    flags = ["--runtime", runtime, "--plugins", plugins, *["--arch", 89] * rehearse]
    assert_succeeded(roihead("engine", onnx_path, "-o", engine, *flags))
    # In a process of its own, since one can hold only one kind of plugin.
    script = f"import runpy; runpy.run_path({__file__!r})['check_engine'](*sys.argv[1:])"
    assert_succeeded(python(script, runtime, plugins, engine, onnx_path, rehearse))
