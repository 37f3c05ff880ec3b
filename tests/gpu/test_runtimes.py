"""ONNX Runtime's CUDA provider and TensorRT's engines, against torch. Each runtime can be waived by name."""

import importlib.util
import pickle

import pytest
import torch
from support import cases, deployed, null_cuda, op_inputs
from support.commands import assert_succeeded, python, require_builder, roihead
from support.models import random_images, tiny_mask_detector
from torch.utils._pytree import tree_map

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


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    """A Mask R-CNN's file, and one of batches of images with what torchvision finds in them."""
    from roihead.export import export_onnx

    model = tiny_mask_detector()
    folder = tmp_path_factory.mktemp("detector")
    recorded = []
    export_onnx(model, folder / "m.onnx")
    for sizes in ([(96, 96)], [(50, 300), (427, 640), (131, 77)], *[[(40, 60)] * 4] * 3):
        images = random_images(*sizes)
        with torch.no_grad():
            results = model(images)
        recorded.append(tree_map(torch.Tensor.numpy, (images, results)))
    (folder / "recorded").write_bytes(pickle.dumps(recorded))
    return folder / "m.onnx", folder / "recorded"


@pytest.mark.parametrize("runtime", ["onnxruntime"])
def test_each_case_in_the_cuda_provider(runtime, device, pytestconfig):
    require(runtime, device, pytestconfig)
    from support.onnx_models import one_node_model, run_session, session

    from roihead._table import deployable_ops

    providers = ["CUDAExecutionProvider" if device.type == "cuda" else "CPUExecutionProvider"]
    for op in deployable_ops():
        for case in op_inputs.CASES[op.name][1]:
            arguments = cases.as_deployed(op.name, cases.arguments(op.name, case))
            tensors, values = cases.split(op.name, arguments)
            loaded = session(one_node_model(op.name, tensors, values), True, providers)
            assert loaded.get_providers()[0] == providers[0]
            cases.assert_agree(run_session(loaded, tensors), cases.run(op.name, arguments, device))


@pytest.mark.parametrize("runtime", ["onnxruntime"])
def test_a_detector_in_the_cuda_provider(runtime, device, pytestconfig, request):
    require(runtime, device, pytestconfig)
    from roihead.export import Predictor

    path, recorded = request.getfixturevalue("detector")
    deployed.assert_finds_what_was_recorded(Predictor(path, provider=device.type), recorded)


@pytest.mark.parametrize("runtime", ["onnxruntime"])
def test_torch_tensors_come_and_go_by_dlpack(runtime, device, pytestconfig, request):
    require(runtime, device, pytestconfig)
    from roihead.export import Predictor

    path, recorded = request.getfixturevalue("detector")
    predictor = Predictor(path, device=str(device), on_device=True)

    def detect(images):
        results = predictor([torch.from_numpy(image).to(device) for image in images])
        results = [{name: torch.from_dlpack(value) for name, value in detections.items()} for detections in results]
        assert {value.device for detections in results for value in detections.values()} == {device}
        return tree_map(lambda value: value.cpu().numpy(), results)

    deployed.assert_finds_what_was_recorded(detect, recorded)


@pytest.mark.parametrize("plugins", ["cpp", "python"])
@pytest.mark.parametrize("runtime", ["tensorrt", "tensorrt_rtx"])
def test_a_detector_as_an_engine(runtime, plugins, device, pytestconfig, request, tmp_path):
    require(runtime, device, pytestconfig)
    if device.type != "cuda" and runtime == "tensorrt":
        pytest.skip("TensorRT builds only with a GPU")
    require_builder(plugins, runtime)
    (onnx_path, recorded) = request.getfixturevalue("detector")
    engine = tmp_path / "m.engine"
    flags = ["--runtime", runtime, "--plugins", plugins]
    if device.type != "cuda":
        flags += ["--arch", 89]
    assert_succeeded(roihead("engine", onnx_path, "-o", engine, *flags))
    if device.type == "cuda":  # in a process of its own, since one can hold only one kind of plugin
        script = "from support import deployed; deployed.check_engine(*sys.argv[1:])"
        assert_succeeded(python(script, engine, recorded, runtime, plugins))
    elif plugins == "python":
        null_cuda.call(deployed.rehearse_engine, onnx_path, tmp_path, recorded, runtime, plugins)
