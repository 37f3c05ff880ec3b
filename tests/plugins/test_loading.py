"""Loading in the real runtimes: each way to load the TensorRT library, and damaged files."""

import pickle

import onnx
import pytest
from support.cases import arguments, as_deployed, split
from support.commands import assert_succeeded, each_kind_of_plugin, python, require_builder
from support.onnx_models import one_node_model, run_session, session

from roihead._table import build_info

pytestmark = pytest.mark.skipif(
    "emulated" in build_info()["cuda_architectures"], reason="needs the real libraries, not the emulated ones"
)

PRELUDE = """
import ctypes, pickle, roihead
path = roihead.library_path

def builds(trt, model):
    log = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(log)
    network = builder.create_network(0)
    config = builder.create_builder_config()
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    parser = trt.OnnxParser(network, log)
    return parser.parse(model) and builder.build_serialized_network(network, config) is not None

with open(sys.argv[1], "rb") as file:
    models = pickle.load(file)
"""


def pooler_model():
    """Returns a one-node model, and its inputs."""
    op = "pyramid_roi_align"
    tensors, values = split(op, as_deployed(op, arguments(op)))
    return one_node_model(op, tensors, values), tensors


def run_in_tensorrt(script, models, folder):
    serialised = {name: model.SerializeToString() for name, model in models.items()}
    (folder / "models").write_bytes(pickle.dumps(serialised))
    result = python(PRELUDE + script, folder / "models", without=["torch"])
    assert_succeeded(result)
    return result


IMPORT = "import tensorrt_rtx as trt"
OPEN = "ctypes.CDLL(path('tensorrt'))"
LOAD = "handle = trt.get_plugin_registry().load_library(path('tensorrt')); assert handle"
UNLOAD = "trt.get_plugin_registry().deregister_library(handle)"


@pytest.mark.parametrize(
    ("steps", "registered"),
    [
        pytest.param([IMPORT, OPEN], True, id="as trtexec and Triton"),
        pytest.param([OPEN, IMPORT], True, id="as polygraphy run"),
        pytest.param([IMPORT, LOAD], True, id="loadLibrary"),
        pytest.param([IMPORT, OPEN, LOAD], True, id="both"),
        pytest.param([IMPORT, LOAD, UNLOAD], False, id="unloaded"),
    ],
)
def test_each_way_to_load_the_library(steps, registered, tmp_path):
    require_builder("cpp")
    script = "\n".join([*steps, "print(builds(trt, models['intact']))"])
    result = run_in_tensorrt(script, {"intact": pooler_model()[0]}, tmp_path)
    assert result.stdout.splitlines()[-1] == str(registered)
    assert "already registered" not in result.stdout + result.stderr


def set_attribute(name, value):
    def damage(graph, tensors):
        attributes = graph.node[0].attribute
        attributes.remove(next(attribute for attribute in attributes if attribute.name == name))
        if value is not None:
            attributes.append(onnx.helper.make_attribute(name, value))

    return damage


def set_boxes(change, element_type=onnx.TensorProto.FLOAT):
    def damage(graph, tensors):
        tensors[0] = change(tensors[0])
        graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("in0", element_type, tensors[0].shape))

    return damage


# Each way to damage the model, and what ONNX Runtime then says.
DAMAGES = {
    "no inputs": (lambda graph, _: graph.node[0].ClearField("input"), "input size 0"),
    "a map too many": (lambda graph, _: graph.node[0].input.append("in2"), "4 feature maps but 3 scales"),
    "an output too many": (lambda graph, _: graph.node[0].output.append("more"), "output size 2"),
    "rank 0": (set_boxes(lambda boxes: boxes[0, 0]), "boxes must have the 2 dimensions"),
    "rank 6": (set_boxes(lambda boxes: boxes[None, None, None, None]), "boxes must have the 2 dimensions"),
    "dtype": (set_boxes(lambda boxes: boxes.long(), onnx.TensorProto.INT64), r"tensor\(int64\)"),
    "absent attribute": (set_attribute("output_height", None), "pyramid_roi_align: the attribute output_height"),
    "attribute's value": (set_attribute("output_height", -7), "output_height is -7"),
    "attribute's type": (set_attribute("output_height", "seven"), "output_height must be given, as one integer"),
    "integers for floats": (set_attribute("level_areas", [100, 400]), "level_areas must be a list of floats"),
    "text for floats": (set_attribute("level_areas", "100"), "level_areas must be a list of floats"),
}


def damaged_model(name):
    model, tensors = pooler_model()
    damage, _ = DAMAGES[name]
    damage(model.graph, tensors)
    return model, tensors


@pytest.mark.parametrize("name", DAMAGES)
def test_onnxruntime_refuses_a_damaged_file(name):
    model, tensors = damaged_model(name)
    _, message = DAMAGES[name]
    with pytest.raises(Exception, match=message):
        run_session(session(model, library=True), tensors)


@each_kind_of_plugin
def test_tensorrt_refuses_damaged_files(plugins, tmp_path):
    require_builder(plugins)
    script = f"""
from roihead.export import load_tensorrt
trt = load_tensorrt("tensorrt_rtx", "{plugins}")
print([name for name, model in models.items() if builds(trt, model)])
"""
    models = {name: damaged_model(name)[0] for name in DAMAGES} | {"intact": pooler_model()[0]}
    assert run_in_tensorrt(script, models, tmp_path).stdout.splitlines()[-1] == "['intact']"
