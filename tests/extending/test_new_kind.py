"""A new kind of output needs only its class and a line in the table, as here. It trains, flips, exports and tiles."""

import math

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import roihead
from roihead.export import Predictor, export_onnx
from roihead.head import BoxLayers, Branch, RoIs, Sampler, Samples
from roihead.structures import KINDS, Kind
from roihead.structures.kinds import constant_like
from roihead.training.augmentation import flip

SIDE = 64  # of the model's input. The images are twice that, so that a missing resize would show
RADIUS = 20


class Circles(Kind):
    """[..., 3]: centre x, centre y and radius."""

    min_width = 3
    max_width = 3

    @staticmethod
    def scale_factors(width: int, x: float, y: float) -> list[float]:
        return [x, y, math.sqrt(x * y)]

    def shift(self, values, x, y):
        return values + constant_like(values, [x, y, 0])

    def flip(self, values, axis, size):
        return KINDS["points"].flip(values, axis, size)


class Hole(Branch):
    """Learns where in its box an object's hole lies, and how large it is."""

    def __init__(self):
        super().__init__(outputs={"hole": "circles"}, targets={"hole": "circles"})
        self.pool = roihead.ops.PyramidRoIAlign(5, strides=(4,))
        self.linear = nn.Linear(16 * 5 * 5, 3)

    def forward(self, features: list[Tensor], rois: RoIs, earlier: dict[str, Tensor]) -> dict[str, Tensor]:
        shares = self.linear(self.pool(features, rois.boxes, rois.image_index).flatten(1)).sigmoid()
        sides = rois.boxes[:, 2:] - rois.boxes[:, :2]
        centres = rois.boxes[:, :2] + shares[:, :2] * sides
        return {"hole": torch.cat([centres, shares[:, 2:] * sides[:, :1]], dim=1)}

    def losses(self, outputs: dict[str, Tensor], targets: dict[str, Tensor], samples: Samples) -> dict[str, Tensor]:
        return {"loss_hole": ((outputs["hole"] - targets["hole"]).abs().mean(1) * samples.weights).mean() / 4}


def washers(centres, size=(2 * SIDE, 2 * SIDE)):
    """Returns an image of red squares, each with a green hole right of its centre, and its target."""
    ys, xs = torch.meshgrid(torch.arange(size[0]) + 0.5, torch.arange(size[1]) + 0.5, indexing="ij")
    image = torch.zeros(3, *size)
    for x, y in centres:
        image[0, y - RADIUS : y + RADIUS, x - RADIUS : x + RADIUS] = 1
        image[1, torch.hypot(xs - (x + 10), ys - y) < 8] = 1
    boxes = torch.tensor([[x - RADIUS, y - RADIUS, x + RADIUS, y + RADIUS] for x, y in centres]).float()
    holes = torch.tensor([[x + 10, y, 8] for x, y in centres]).float()
    return image, {"boxes": boxes, "labels": torch.ones(len(centres), dtype=torch.int64), "hole": holes}


@pytest.fixture(scope="module", autouse=True)
def _circles():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(KINDS, "circles", Circles())
        yield


@pytest.fixture(scope="module")
def model():
    """It trains scripted. The hole is on the left only in the images that `flip` has mirrored."""
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU())
    model = roihead.build_detector(
        backbone,
        2,
        width=16,
        min_size=SIDE,
        max_size=SIDE,
        anchor_sizes=[20, 40],
        proposals=(32, 32),
        box_head=BoxLayers(16 * 49, 64),
        sampler=Sampler(16),
        branches={"hole": Hole()},
    )
    scripted = torch.jit.script(model)
    optimiser = torch.optim.Adam(model.parameters(), 0.004)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 300)
    kinds = {"boxes": "boxes", **model.roi_heads.target_kinds()}
    for _ in range(300):
        image, target = washers(torch.randint(RADIUS, 2 * SIDE - RADIUS, (1, 2)).tolist())
        mirrored_image, mirrored_target = flip(image, target, kinds, axis=0)
        losses, _ = scripted([image, mirrored_image], [target, mirrored_target])
        optimiser.zero_grad()
        sum(losses.values()).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


@pytest.fixture(scope="module")
def onnx_path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("circles") / "model.onnx"
    export_onnx(model, path)
    return path


def test_it_trains_and_flips(model):
    image, _ = washers([(40, 70)])
    scripted = torch.jit.script(model)
    for picture, hole in ((image, [50, 70, 8]), (image.flip(2), [2 * SIDE - 50, 70, 8])):
        assert model([picture])[0]["hole"][0].tolist() == pytest.approx(hole, abs=2.5)
        assert scripted([picture])[1][0]["hole"][0].tolist() == pytest.approx(hole, abs=2.5)


def test_it_exports(model, onnx_path):
    image, _ = washers([(40, 70)])
    np.testing.assert_allclose(Predictor(onnx_path)(image).hole[0], model([image])[0]["hole"][0].detach(), atol=0.01)


def test_it_tiles(onnx_path):
    image, target = washers([(40, 50), (150, 200), (330, 90)], size=(256, 384))
    detections = Predictor(onnx_path, tile=2 * SIDE, overlap=0.5)(image)[:3]
    np.testing.assert_allclose(detections.hole[np.argsort(detections.hole[:, 0])], target["hole"], atol=2.5)


def test_a_process_that_lacks_the_kind_refuses_the_file(onnx_path, monkeypatch):
    monkeypatch.delitem(KINDS, "circles")
    with pytest.raises(ValueError, match=r"no kind 'circles'.*import the module"):
        Predictor(onnx_path)
