"""Files in the oldest ONNX Runtime that roihead declares. `make test-versions` runs much more there."""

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


def there(script, given, folder):
    """Returns the script's `result`."""
    pins = oldest("cpu")
    site = folder_with(pins["onnxruntime"], pins["onnx"], "numpy<2")
    (folder / "pickle").write_bytes(pickle.dumps(given))
    whole = f"""
sys.path.insert(0, {str(site)!r})
import pathlib, pickle, numpy as np, onnxruntime
assert onnxruntime.__file__.startswith({str(site)!r})
given = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
{script}
pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(result))
"""
    assert_succeeded(python(whole, folder / "pickle", without=["torch"]))
    return pickle.loads((folder / "pickle").read_bytes())


def assert_predicts(path, image, expected, folder):
    script = """
from roihead import _native
from roihead.export import Predictor
predictors, find = [Predictor(given[0])], _native.find_library
_native.find_library = lambda stem: None if "onnxruntime" in stem else find(stem)
predictors.append(Predictor(given[0]))
result = [{k: v.tolist() for k, v in each([np.float32(given[1])])[0].items()} for each in predictors]
"""
    for found in there(script, (path, image.tolist()), folder):
        assert_same_detections([{name: torch.tensor(value) for name, value in found.items()}], expected)


@pytest.mark.parametrize("name", ["detector.onnx", "frames.onnx"])
def test_a_file_of_the_first_release_with_and_without_the_library(name, tmp_path):
    stored = torch.load(FIRST_FORMAT / "expected.pth")["detector"]
    assert_predicts(FIRST_FORMAT / name, stored["image"].permute(2, 0, 1) / 255, stored["detections"], tmp_path)


@torch.no_grad()
def test_a_new_mask_rcnn_with_and_without_the_library(tmp_path):
    model, images = tiny_mask_detector(box_detections_per_img=5), random_images((30, 40))
    export_onnx(model, tmp_path / "m.onnx")
    assert_predicts(tmp_path / "m.onnx", images[0], model(images), tmp_path)
    assert there("result = bool(onnxruntime.InferenceSession(given))", tmp_path / "m.onnx", tmp_path)


class Poolers(torch.nn.Module):
    """Four nodes of one op, with lists of different lengths, of which two are alike."""

    def forward(self, fine, coarse, boxes, index):
        kinds = [([fine, coarse], 2), ([fine], 3), ([fine, coarse], 4), ([coarse], 3)]
        return [
            ops.pyramid_roi_align(maps, boxes, index, [n, n], [1.0, 0.5][: len(maps)], [30.0][: len(maps) - 1])
            for maps, n in kinds
        ]


def test_each_node_gets_its_own_body_in_a_plain_session(tmp_path):
    inputs = torch.rand(1, 2, 12, 12), torch.rand(1, 2, 6, 6), torch.tensor([[1.0, 1, 4, 5], [0, 2, 11, 9]])
    inputs += (torch.zeros(2, dtype=torch.int32),)
    model = torch.onnx.export(Poolers().eval(), inputs, opset_version=18, verbose=False).model_proto
    attach_fallbacks(model)
    script = """
session = onnxruntime.InferenceSession(given[0])
feed = {port.name: np.array(x, "i4" if "int" in port.type else "f4") for port, x in zip(session.get_inputs(), given[1])}
result = [output.tolist() for output in session.run(None, feed)]
"""
    outputs = there(script, (model.SerializeToString(), [tensor.tolist() for tensor in inputs]), tmp_path)
    torch.testing.assert_close(list(map(torch.tensor, outputs)), Poolers()(*inputs))
