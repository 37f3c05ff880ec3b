"""Files in the oldest ONNX Runtime that the op library loads in."""

import pickle
import sys
from pathlib import Path

import pytest
import torch
from support.commands import assert_succeeded, python
from support.compare import assert_same_detections
from support.models import random_images, tiny_mask_detector
from support.versions import folder_with, oldest

from roihead import ops
from roihead.export import attach_fallbacks, export_onnx

FIRST_FORMAT = Path(__file__).parents[1] / "release/format_1"

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 13), reason="that ONNX Runtime has no wheel for this Python")


def run_in_oldest_runtime(script, argument, folder):
    """Runs a script that reads the variable `argument`, and returns its variable `result`."""
    site = folder_with("onnxruntime==1.18", oldest()["onnx"], "numpy<2")
    (folder / "pickle").write_bytes(pickle.dumps(argument))
    program = f"""
sys.path.insert(0, {str(site)!r})
import pathlib, pickle, numpy as np, onnxruntime
assert onnxruntime.__file__.startswith({str(site)!r})
argument = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
{script}
pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(result))
"""
    assert_succeeded(python(program, folder / "pickle", without=["torch"]))
    return pickle.loads((folder / "pickle").read_bytes())


def assert_predicts(path, image, expected, folder):
    """Checks the detections with the op library, and then with the fallback bodies."""
    script = """
from roihead import _native
from roihead.export import Predictor
path, image = argument
with_library = Predictor(path)
find_library = _native.find_library
_native.find_library = lambda stem: None if "onnxruntime" in stem else find_library(stem)
without_library = Predictor(path)
result = []
for predictor in (with_library, without_library):
    [detections] = predictor([np.float32(image)])
    result.append({name: value.tolist() for name, value in detections.items()})
"""
    for detections in run_in_oldest_runtime(script, (path, image.tolist()), folder):
        assert_same_detections([{name: torch.tensor(value) for name, value in detections.items()}], expected)


@pytest.mark.parametrize("name", ["detector.onnx", "frames.onnx"])
def test_a_file_of_the_first_release_with_and_without_the_library(name, tmp_path):
    stored = torch.load(FIRST_FORMAT / "expected.pth")["detector"]
    assert_predicts(FIRST_FORMAT / name, stored["image"].permute(2, 0, 1) / 255, stored["detections"], tmp_path)


@torch.no_grad()
def test_a_new_mask_rcnn_with_and_without_the_library(tmp_path):
    model = tiny_mask_detector(box_detections_per_img=5)
    images = random_images((30, 40))
    export_onnx(model, tmp_path / "m.onnx")
    assert_predicts(tmp_path / "m.onnx", images[0], model(images), tmp_path)
    assert run_in_oldest_runtime("result = bool(onnxruntime.InferenceSession(argument))", tmp_path / "m.onnx", tmp_path)


class Poolers(torch.nn.Module):
    """Four nodes of one op, with lists of different lengths, of which two are alike."""

    def forward(self, fine, coarse, boxes, index):
        return [
            ops.pyramid_roi_align([fine, coarse], boxes, index, [2, 2], [1.0, 0.5], [30.0]),
            ops.pyramid_roi_align([fine], boxes, index, [3, 3], [1.0], []),
            ops.pyramid_roi_align([fine, coarse], boxes, index, [4, 4], [1.0, 0.5], [30.0]),
            ops.pyramid_roi_align([coarse], boxes, index, [3, 3], [1.0], []),
        ]


def test_each_node_gets_its_own_body_in_a_plain_session(tmp_path):
    boxes = torch.tensor([[1.0, 1, 4, 5], [0, 2, 11, 9]])
    inputs = (torch.rand(1, 2, 12, 12), torch.rand(1, 2, 6, 6), boxes, torch.zeros(2, dtype=torch.int32))
    model = torch.onnx.export(Poolers().eval(), inputs, opset_version=18, verbose=False).model_proto
    attach_fallbacks(model)
    script = """
model, inputs = argument
session = onnxruntime.InferenceSession(model)
feed = {}
for port, values in zip(session.get_inputs(), inputs):
    feed[port.name] = np.array(values, np.int32 if "int" in port.type else np.float32)
result = [output.tolist() for output in session.run(None, feed)]
"""
    outputs = run_in_oldest_runtime(
        script, (model.SerializeToString(), [tensor.tolist() for tensor in inputs]), tmp_path
    )
    torch.testing.assert_close(list(map(torch.tensor, outputs)), Poolers()(*inputs))
