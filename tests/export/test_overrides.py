"""The file does what the module does: its subclass's methods and its hooks."""

import pytest
import torch
from support.compare import assert_same_detections
from support.models import head_inputs, random_images, small_head, tiny_detector
from support.onnx_models import run_session, session
from torch import Tensor

from roihead import RoIHead, convert
from roihead.detector import Detector
from roihead.export import Predictor, export_onnx
from roihead.export.graph.inference import Inference


class HalvesTensors(RoIHead):
    def detect_tensors(self, features: list[Tensor], proposals, proposal_count, image_sizes) -> list[Tensor]:
        found = self._detect_tensors(features, proposals, proposal_count, image_sizes, None, False)
        return [found[0], found[1] / 2, found[2], found[3], found[4]]


class HalvesWithOptions(RoIHead):
    def detect_tensors(self, *arguments, **options):
        boxes, scores, *rest = super().detect_tensors(*arguments, **options)
        return [boxes, scores / 2, *rest]


class HalvesDict(RoIHead):
    def detect(self, features: list[Tensor], proposals, proposal_count, image_sizes) -> dict[str, Tensor]:
        found = self.detect_tensors(features, proposals, proposal_count, image_sizes)
        return {
            "boxes": found[0],
            "scores": found[1] / 2,
            "labels": found[2],
            "count": found[4],
            "top": found[1][:, :1],
        }


class HalvingDetector(Detector):
    def detect(self, images, image_sizes):
        found = super().detect(images, image_sizes)
        return found | {"scores": found["scores"] / 2}


def as_a(kind, module):
    """A head of this class and the same parts, or the same detector as one."""
    if isinstance(module, Detector):
        return kind(module.transform, module.backbone, module.rpn, module.roi_heads).eval()
    parts = {"box_head": module.box_head, "box_predictor": module.box_predictor, "detections_per_img": 20}
    return kind(8, 4, (4, 8), **parts).eval()


def hooked(head):
    head.register_forward_hook(lambda module, inputs, found: found | {"scores": found["scores"] / 2})
    return head


HEADS = {
    "detect_tensors": lambda: as_a(HalvesTensors, small_head()),
    "detect": lambda: as_a(HalvesDict, small_head()),
    "scripted detect_tensors": lambda: torch.jit.script(HEADS["detect_tensors"]()),
    "scripted detect": lambda: torch.jit.script(HEADS["detect"]()),
    "hook": lambda: hooked(small_head()),
}


def outputs_of(path, inputs):
    loaded = session(path, library=True)
    return dict(zip([value.name for value in loaded.get_outputs()], run_session(loaded, inputs), strict=True))


@pytest.mark.parametrize("name", HEADS)
@torch.no_grad()
def test_a_heads_change_is_in_the_file_and_options_that_would_bypass_it_are_refused(name, tmp_path):
    head, (features, *rest) = HEADS[name](), head_inputs()
    export_onnx(head, tmp_path / "m.onnx")
    found = outputs_of(tmp_path / "m.onnx", [*features, *rest])
    torch.testing.assert_close(found, head(features, *rest), rtol=1e-4, atol=1e-4)
    assert 0.3 < found["scores"].max() <= 0.5
    for options in ({"threshold_inputs": True}, {"outputs": ["class_scores"]}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} would bypass the head's own"):
            export_onnx(head, tmp_path / "m.onnx", **options)


@torch.no_grad()
def test_an_override_that_takes_the_options_gets_them(tmp_path):
    head, (features, *rest) = as_a(HalvesWithOptions, small_head()), head_inputs()
    export_onnx(head, tmp_path / "m.onnx", threshold_inputs=True, outputs=["class_scores"])
    found = outputs_of(tmp_path / "m.onnx", [*features, *rest, torch.tensor([0.6]), torch.tensor([0.3])])
    head.score_thresh, head.nms_thresh = 0.6, 0.3
    assert found.pop("class_scores").shape == (2, 20, 4)
    torch.testing.assert_close(found, head(features, *rest), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_detectors_own_detect_and_its_heads_hook_serve_torch_and_the_file(tmp_path):
    model, images = as_a(HalvingDetector, convert(tiny_detector())), random_images((60, 80))
    hooked(model.roi_heads)
    [expected] = tiny_detector()(images)
    expected["scores"] /= 4
    export_onnx(model, tmp_path / "m.onnx")
    assert_same_detections(model(images), [expected])
    assert_same_detections(Predictor(tmp_path / "m.onnx")(images), [expected])
    with pytest.raises(ValueError, match="would bypass the detector's own `detect`"):
        export_onnx(model, tmp_path / "m.onnx", threshold_inputs=True)


def test_a_change_to_a_detectors_lists_is_said_to_be_left_out():
    model = convert(tiny_detector())
    model.register_forward_hook(lambda module, inputs, found: found[:1])
    with pytest.warns(UserWarning, match="without your change to its `forward`"):
        Inference(model, thresholds=False, details=())
