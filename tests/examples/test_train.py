"""examples/train.py and its data set."""

import ast
import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from coco_folder import CocoFolder
from PIL import Image, ImageDraw
from support.commands import assert_succeeded
from support.datasets import written

from roihead.export import load_model
from roihead.models.sources import model_source

TESTS = Path(__file__).parents[1]
EXAMPLE = TESTS.parent / "examples" / "train.py"
MODEL = "support.models:tiny_mask_detector"


def train(*arguments, launcher=(), **environment):
    command = [sys.executable, *launcher, EXAMPLE, *arguments]
    environment = os.environ | {"PYTHONPATH": str(TESTS)} | environment
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=600)


@pytest.fixture
def folder(tmp_path):
    """Two images, of which the second has no objects. The categories' ids have gaps, and are out of order."""
    (tmp_path / "images").mkdir()
    image = Image.new("L", (96, 96))
    image.save(tmp_path / "images" / "empty.png")
    ImageDraw.Draw(image).rectangle((10, 20, 49, 69), 255)
    image.save(tmp_path / "images" / "one.png")
    square = {
        "image_id": 5,
        "category_id": 7,
        "bbox": [10, 20, 40, 50],
        "segmentation": [[10, 20, 50, 20, 50, 70, 10, 70]],
    }
    split = {
        "images": [
            {"id": i, "file_name": f"{name}.png", "height": 96, "width": 96} for i, name in ((5, "one"), (6, "empty"))
        ],
        "annotations": [square | {"id": 1}, square | {"id": 2, "bbox": [3, 3, 0, 0]}, square | {"id": 3, "iscrowd": 1}],
        "categories": [{"id": 90, "name": "c"}, {"id": 0, "name": "a"}, {"id": 7, "name": "b"}],
    }
    for name in ("train", "val"):
        (tmp_path / f"{name}.json").write_text(json.dumps(split))
    return tmp_path


def test_the_example_has_fewer_than_100_lines():
    assert len(EXAMPLE.read_text().splitlines()) < 100


@pytest.mark.parametrize("name", ["train.py", "coco_folder.py"])
def test_the_example_uses_only_public_names(name):
    for node in ast.walk(ast.parse(EXAMPLE.with_name(name).read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.module.startswith("roihead")
        elif isinstance(node, ast.Import):
            assert not any(alias.name.startswith("roihead.") for alias in node.names)
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            assert owner == "self" or not node.attr.startswith("_")
            if owner.split(".")[0] == "roihead":
                assert node.attr in pkgutil.resolve_name(owner).__all__


def test_a_folder_gives_targets_and_scores_them_as_perfect(folder):
    data = CocoFolder(folder, "val")
    target = data.target(0, ["masks"])
    assert target["boxes"].tolist() == [[10, 20, 50, 70]]
    assert target["labels"].tolist() == [2]
    assert target["masks"].sum() == 2000
    detections = target | {"scores": torch.ones(1), "masks": target["masks"][:, None]}
    nothing = {name: values[:0] for name, values in detections.items()}
    ap = data.average_precision(lambda images: [detections if images[0].any() else nothing])
    assert ap == pytest.approx({"box": 0.5, "mask": 0.5}, abs=0.01)  # the box of no size cannot be found


@pytest.mark.full_size
def test_a_model_gets_the_datas_keypoint_count(folder):
    for name in ("train.json", "val.json"):
        split = json.loads((folder / name).read_text())
        for category in split["categories"]:
            category["keypoints"] = ["head", "tail"]
        for annotation in split["annotations"]:
            annotation["keypoints"] = [20, 30, 2, 40, 60, 2]
        (folder / name).write_text(json.dumps(split))
    flags = "--model", "support.models:tiny_keypoint_detector", "--steps", 3, "--max-objects", 4
    assert_succeeded(train(folder, *flags, "-o", folder / "c.pth"))
    weights = torch.load(folder / "c.pth")["model"]
    assert len(weights["roi_heads.keypoint_predictor.kps_score_lowres.bias"]) == 2


@pytest.mark.full_size
def test_weights_follow_their_classes_by_name(folder):
    factory = "support.runs:minimal_detector"
    weights = load_model(factory, "none").state_dict()
    weights["roi_heads.box_predictor.cls_score.bias"] = torch.tensor([0.0, 10, 20])
    torch.save({"model": weights, "class_names": ["background", "c", "a"]}, folder / "earlier.pth")
    flags = "--model", factory, "--weights", folder / "earlier.pth", "--steps", 3
    assert_succeeded(train(folder, *flags, "-o", folder / "c.pth"))
    bias = torch.load(folder / "c.pth")["model"]["roi_heads.box_predictor.cls_score.bias"]
    assert bias.tolist() == pytest.approx([0, 20, 0, 10], abs=0.5)


def test_a_checkpoint_of_the_released_example_opens_and_resumes(tmp_path):
    """Release 0.2.0's example wrote it, with --steps 6 --stop-after 3."""
    factory = "support.runs:minimal_detector"
    path = shutil.copy(Path(__file__).with_name("released_checkpoint.pth"), tmp_path)
    torch.testing.assert_close(load_model(factory, path).state_dict(), torch.load(path)["model"], rtol=0, atol=0)
    assert_succeeded(train(written(tmp_path / "data"), "--model", factory, "--resume", "-o", path))
    resumed = torch.load(path)
    assert resumed["schedule"]["last_epoch"] == 6
    assert resumed["optimiser"]["state"][0]["step"] == 6


@pytest.mark.full_size
def test_a_resumed_run_equals_an_unbroken_one_and_export_reads_it(folder):
    common = [folder, "--model", MODEL, "--steps", 6, "-o"]
    whole = train(*common, folder / "whole.pth")
    assert_succeeded(whole)
    assert re.fullmatch(r"box AP \d\.\d+, mask AP \d\.\d+\n", whole.stdout)
    assert_succeeded(train(*common, folder / "parts.pth", "--stop-after", 3))
    halfway = load_model(MODEL, folder / "parts.pth").state_dict()
    assert_succeeded(train(*common, folder / "parts.pth", "--resume"))
    first = load_model(MODEL, folder / "whole.pth")
    second = load_model(MODEL, folder / "parts.pth")
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=1e-5)
    assert not torch.equal(halfway["roi_heads.box_head.fc6.bias"], second.roi_heads.box_head.fc6.bias)
    assert model_source(MODEL).build(str(folder / "whole.pth")).class_names == ["background", "a", "b", "c"]
    assert "exists: pass --resume" in train(*common, folder / "whole.pth").stderr


TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
)

ONE_RANK_WITHOUT_OBJECTS = """
import os, torch, roihead
from support.models import *
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
model = roihead.convert(tiny_mask_detector()).train()
start = torch.nn.utils.parameters_to_vector(model.roi_heads.mask_head.parameters()).detach()
runner = torch.nn.parallel.DistributedDataParallel(torch.jit.script(model))
optimiser = torch.optim.SGD(model.parameters(), 1e-3)
torch.manual_seed(rank)
for step in range(4):
    optimiser.zero_grad()
    sum(runner(random_images((128, 160)), random_targets([3 * rank]))[0].values()).backward()
    optimiser.step()
mine = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
both = [torch.empty_like(mine) for _ in range(2)]
torch.distributed.all_gather(both, mine)
assert torch.equal(*both) and mine.isfinite().all()
assert not torch.equal(start, torch.nn.utils.parameters_to_vector(model.roi_heads.mask_head.parameters()))
torch.distributed.destroy_process_group()
os._exit(0)  # a thread of gloo's that still holds a tensor as Python shuts down aborts the process
"""


@pytest.mark.full_size
def test_two_ranks_stay_in_step_while_one_sees_no_objects(tmp_path):
    (tmp_path / "ranks.py").write_text(ONE_RANK_WITHOUT_OBJECTS)
    environment = os.environ | {"PYTHONPATH": str(TESTS), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *TORCHRUN, tmp_path / "ranks.py"]
    assert_succeeded(subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300))


@pytest.mark.full_size
def test_the_example_runs_under_torchrun(folder):
    result = train(
        folder, "--model", MODEL, "--steps", 4, "-o", folder / "c.pth", launcher=TORCHRUN, GLOO_SOCKET_IFNAME="lo"
    )
    assert_succeeded(result)
    assert result.stdout.count("box AP") == 1


def test_a_missing_image_is_named_before_training(folder):
    shutil.move(folder / "images" / "one.png", folder)
    with pytest.raises(FileNotFoundError, match=r"one\.png, which does not exist"):
        CocoFolder(folder, "train")
