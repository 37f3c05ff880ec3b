"""A file that takes frames scales each output as its kind does, or the export refuses."""

import math

import numpy as np
import onnx
import pytest
from onnx import helper
from support.onnx_models import session

from roihead.export.graph.frames import take_frames
from roihead.structures.kinds import KINDS, Kind, Points
from roihead.structures.metadata import Metadata, Resize

# Frames of 20x60 are resized to 16x24.
FRAMES = np.zeros((2, 20, 60, 3), np.uint8)
STRETCH_X = 60 / 24
STRETCH_Y = 20 / 16


class Reversed(Kind):
    """A y, a number that does not move, and an x."""

    @staticmethod
    def scale_factors(width, x, y):
        return [y, 1.0, x]


class Landmarks(Points):
    pass


class Radii(Kind):
    @staticmethod
    def scale_factors(width, x, y):
        return [math.sqrt(x * y)] * width


class LongerSides(Kind):
    @staticmethod
    def scale_factors(width, x, y):
        return [max(x, y)] * width


class Slopes(Kind):
    def scale(self, values, x, y):
        return values * (y / x)


@pytest.fixture(autouse=True)
def custom_kinds(monkeypatch):
    for kind in (Reversed, Landmarks, Radii, LongerSides, Slopes):
        monkeypatch.setitem(KINDS, kind.__name__, kind())


def scaled_in_the_graph(values, kind):
    """Returns `values` after they have passed through a file that takes frames, as an output of this kind."""
    inputs = [
        helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, [2, 3, 16, 24]),
        helper.make_tensor_value_info("image_sizes", onnx.TensorProto.INT32, [2, 2]),
    ]
    output = helper.make_tensor_value_info("extra", onnx.TensorProto.FLOAT, values.shape)
    node = helper.make_node("Constant", [], ["extra"], value=onnx.numpy_helper.from_array(values))
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("roihead", 1)]
    model = helper.make_model(helper.make_graph([node], "g", inputs, [output]), opset_imports=opsets, ir_version=10)
    metadata = Metadata("detector", 3, 8, Resize(16, 24, [16, 24]), output_kinds={"extra": kind})
    take_frames(model.graph, metadata, batch=2, frame_size=None)
    return session(model, library=True).run(["extra"], {"frames": FRAMES})[0]


@pytest.mark.parametrize("inner_shape", [(4,), (4, 3)])
@pytest.mark.parametrize(
    ("kind", "width"),
    [("values", 2), ("masks", 3), ("points", 3), ("boxes", 4), ("oriented", 5), ("Landmarks", 2), ("Reversed", 3)],
)
def test_an_output_is_scaled_as_its_kind_scales_arrays(kind, width, inner_shape):
    values = np.random.default_rng(0).uniform(1, 80, (2, *inner_shape, width)).astype(np.float32)
    expected = KINDS[kind].scale(values, STRETCH_X, STRETCH_Y)
    np.testing.assert_allclose(scaled_in_the_graph(values, kind), expected, rtol=1e-5)


def test_a_custom_kind_by_hand():
    scaled = scaled_in_the_graph(np.full((2, 1, 3), 4, np.float32), "Reversed")
    assert scaled[0].tolist() == [[5, 4, 10]]


@pytest.mark.parametrize("kind", ["Radii", "LongerSides", "Slopes", "boxes"])
def test_a_kind_that_the_graph_cannot_scale_is_refused(kind):
    with pytest.raises(ValueError, match=f"cannot scale the output 'extra', of the kind '{kind}'.*for images"):
        scaled_in_the_graph(np.ones((2, 4, 3), np.float32), kind)


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match="there is no kind 'Curves'"):
        scaled_in_the_graph(np.ones((2, 4, 3), np.float32), "Curves")
