"""A kind of output that a user adds: its checks, how it follows a resize, and its name in an export."""

import pytest
import torch
from support.models import built_detector, random_images, random_targets
from torch import Tensor

from roihead.export import export_onnx
from roihead.head import Branch, RoIs, Samples
from roihead.structures import KINDS, Kind
from roihead.structures.kinds import Masks
from roihead.structures.metadata import read_onnx

pytestmark = [pytest.mark.not_emulated, pytest.mark.may_skip]
pytest.importorskip("torchvision", reason="needs torchvision")

IMAGE_SIZE = (32, 20)
RESIZED_SIZE = (64, 80)  # so x grows 4 times, and y 2 times
CIRCLE = [8.0, 6.0, 3.0]


class Circles(Kind):
    min_width = 3
    max_width = 3

    @staticmethod
    def scale_factors(width: int, x: float, y: float) -> list[float]:
        return [x, y, (x + y) / 2]


class Areas(Kind):
    def scale(self, values, x, y):
        return values * x * y


class NotStatic(Kind):
    def scale_factors(self, width, x, y):
        return [x * y] * width


class NotScriptable(Kind):
    @staticmethod
    def scale_factors(width: int, x: float, y: float) -> list[float]:
        return [*{x * y}] * width


@pytest.fixture(autouse=True)
def custom_kinds(monkeypatch):
    monkeypatch.setitem(KINDS, "circles", Circles())
    monkeypatch.setitem(KINDS, "areas", Areas())
    monkeypatch.setitem(KINDS, "not static", NotStatic())
    monkeypatch.setitem(KINDS, "not scriptable", NotScriptable())
    monkeypatch.setitem(KINDS, "outlines", Masks())


class Constant(Branch):
    """Predicts the same row for every RoI. Its "loss" is the mean of its targets, so that a test can read them."""

    def __init__(self, kind, row):
        super().__init__({"shape": kind}, {"shape": kind}, mask_size=2)
        self.register_buffer("row", torch.tensor(row))

    def forward(self, features: list[Tensor], rois: RoIs, earlier: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"shape": self.row[None].index_select(0, torch.zeros_like(rois.labels))}

    def losses(self, outputs: dict[str, Tensor], targets: dict[str, Tensor], samples: Samples) -> dict[str, Tensor]:
        return {"mean_target": targets["shape"].sum(0) / (samples.weights > 0).sum()}


def detector_with(kind, row):
    model = built_detector(branches={"shape": Constant(kind, row)})
    model.transform.fixed_size = RESIZED_SIZE
    return model


def batch(row):
    target = random_targets([1], IMAGE_SIZE)[0] | {"shape": torch.tensor([row])}
    return random_images(IMAGE_SIZE), [target]


def losses_and_detections(model, row, script):
    images, targets = batch(row)
    if not script:
        return model(images, targets), model.eval()(images)[0]
    scripted = torch.jit.script(model)
    losses, _ = scripted(images, targets)
    _, detections = scripted.eval()(images)
    return losses, detections[0]


@pytest.mark.parametrize("script", [False, True])
@pytest.mark.parametrize(
    ("kind", "row", "resized_target", "output"),
    [
        ("circles", CIRCLE, [32, 12, 9], [2, 3, 1.125]),
        ("oriented", [8.0, 6.0, 4.0, 2.0, 90.0], [32, 12, 8, 8, 90], [2, 3, 2, 0.5, 90]),
    ],
)
def test_targets_and_outputs_follow_the_resize(kind, row, resized_target, output, script):
    losses, detections = losses_and_detections(detector_with(kind, row), row, script)
    assert losses["mean_target"].tolist() == pytest.approx(resized_target)
    assert detections["shape"][0].tolist() == pytest.approx(output)


def test_padded_targets_follow_the_resize():
    model = detector_with("circles", CIRCLE)
    losses = model(*model.pad(*batch(CIRCLE), max_objects=3))
    assert losses["mean_target"].tolist() == pytest.approx([32, 12, 9])


@pytest.mark.parametrize("script", [False, True])
def test_masks_are_known_by_their_class_and_not_their_name(script):
    model = detector_with("outlines", [[1.0, 1.0], [1.0, 1.0]])
    losses, detections = losses_and_detections(model, torch.ones(IMAGE_SIZE).tolist(), script)
    assert losses["mean_target"].shape == (2, 2)
    assert detections["shape"].shape[1:] == (1, *IMAGE_SIZE)


@pytest.mark.parametrize("script", [False, True])
def test_a_wrong_width_is_refused(script):
    model = detector_with("circles", [1.0])
    if script:
        model = torch.jit.script(model)
    error = torch.jit.Error if script else ValueError
    images, targets = batch([1.0, 2.0])
    with pytest.raises(error, match=r"'shape' of image 0 are circles, so their shape \[1, 2\] must end in 3"):
        model(images, targets)
    with pytest.raises(error, match=r"circles.* shape \[\d+, 1\]"):
        model.eval()(images)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("areas", "Areas overrides `scale`"),
        ("not static", "NotStatic.scale_factors is no static method"),
        ("not scriptable", "NotScriptable.scale_factors is not valid TorchScript"),
    ],
)
def test_a_kind_that_a_script_cannot_follow_runs_eagerly_and_is_refused_there(kind, message):
    model = detector_with(kind, [16.0])
    losses, detections = losses_and_detections(model, [16.0], script=False)
    assert losses["mean_target"].tolist() == pytest.approx([128])
    assert detections["shape"][0].tolist() == pytest.approx([2])
    with pytest.raises(TypeError, match=f"the kind '{kind}' cannot be scripted, since {message}"):
        torch.jit.script(model)
    torch.jit.script(model.roi_heads)  # which resizes nothing


def test_a_saved_script_needs_no_entry_in_the_table(tmp_path, monkeypatch):
    torch.jit.script(detector_with("circles", CIRCLE).eval()).save(tmp_path / "m.pt")
    monkeypatch.delitem(KINDS, "circles")
    _, detections = torch.jit.load(tmp_path / "m.pt")(random_images(IMAGE_SIZE))
    assert detections[0]["shape"][0].tolist() == pytest.approx([2, 3, 1.125])


def test_an_export_names_the_kind(tmp_path):
    export_onnx(detector_with("circles", CIRCLE), tmp_path / "m.onnx")
    _, metadata = read_onnx(tmp_path / "m.onnx")
    assert metadata.output_kinds == {"shape": "circles"}


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match=r"the kind of 'shape' must be one of .*circles.*, not 'squares'"):
        Branch({"shape": "squares"})
