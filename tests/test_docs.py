"""The docs' examples run, and their links lead somewhere."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from support.cases import assert_agree
from support.commands import assert_builds, require_builder, run
from support.models import head_inputs, random_targets, tiny_detector
from support.onnx_models import run_session, session
from support.stored import RELEASE

from roihead import cli, ops
from roihead._table import op_table
from roihead.export import export_onnx
from roihead.structures import KINDS

ROOT = Path(__file__).parents[1]


PAGES = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md"))),
]


def run_example(heading, folder, page="docs/training.md"):
    """Runs the first Python block under a heading. TorchScript needs it to be in a file."""
    code = re.search(rf"# {heading}\n.*?```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    (folder / "example.py").write_text(code)
    return runpy.run_path(folder / "example.py", run_name=__name__)


def commands(page):
    """The arguments of each `roihead` command, except a synopsis."""
    lines = re.findall(r"^roihead ([^[\n]+)$", (ROOT / page).read_text(), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_the_readme_with_a_tiny_model_for_its_resnet(tmp_path, monkeypatch):
    model = tiny_detector()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torchvision.models.detection.fasterrcnn_resnet50_fpn", lambda weights: model)
    assert len(run_example("roihead", tmp_path, "README.md")["detections"][0]["boxes"]) > 0

    torch.save(model.state_dict(), "checkpoint.pth")
    Path("photos").mkdir()
    Image.fromarray(torch.randint(256, (90, 120, 3), dtype=torch.uint8).numpy()).save("photos/one.png")
    for command in commands("README.md"):
        needs_more_files = "config.yaml" in command or "--tune" in command
        if needs_more_files or command[0] in ("inspect", "train", "eval"):  # other tests run those
            continue
        if command[0] == "engine":
            require_builder()
        words = [word.replace("fasterrcnn_resnet50_fpn", "support.models:tiny_detector") for word in command]
        status, _, errors = run(*words)
        assert status == 0, errors
    assert {"model.engine", "detections"} <= {path.name for path in tmp_path.iterdir()}


def test_every_command_parses():
    parsed = [cli.make_parser().parse_args(command) for page in PAGES for command in commands(page)]
    assert {arguments.run.__module__.removeprefix("roihead.cli.") for arguments in parsed} == {
        "export",
        "engine",
        "verify",
        "detect",
        "bench",
        "bundle",
        "train",
        "eval",
        "inspect",
    }


def test_opening_stored_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for suffix in ("onnx", "pt"):
        shutil.copy(RELEASE / "format_1" / f"detector.{suffix}", f"model.{suffix}")
    assert run_example("ONNX Runtime", tmp_path, "docs/export.md")["session"].get_inputs()[0].name == "images"
    assert "boxes" in run_example("TorchScript files", tmp_path)["model"]([torch.rand(3, 40, 50)])[1][0]


def test_the_head_under_your_own_backbone(tmp_path):
    assert set(run_example("The head alone", tmp_path)["losses"]) == {
        "loss_classifier",
        "loss_box_reg",
        "loss_mask",
    }


def test_a_branch_of_your_own_scripts_trains_and_exports(tmp_path):
    head = run_example("The short form", tmp_path, "docs/changing.md")["head"]
    features, *rest = head_inputs()
    inputs = [level.repeat(1, 8, 1, 1) for level in features], *rest
    targets = [target | {"colour": torch.full_like(target["labels"], 2)} for target in random_targets(classes=3)]
    scripted, optimiser = torch.jit.script(head), torch.optim.SGD(head.branches.parameters(), 0.05)
    optimiser.param_groups[0]["params"][0].data.zero_()
    history = []
    for _ in range(30):
        optimiser.zero_grad()
        history.append(scripted(*inputs, targets)["loss_colour"])
        history[-1].backward()
        optimiser.step()
    assert history[-1] < history[0] / 3

    export_onnx(head, tmp_path / "head.onnx")
    loaded, expected = session(tmp_path / "head.onnx", library=True), scripted.eval()(*inputs)
    outputs = dict(
        zip([value.name for value in loaded.get_outputs()], run_session(loaded, [*inputs[0], *rest]), strict=True)
    )
    assert outputs["colour"].shape == (2, 100, 5)
    assert_agree([outputs["colour"].sum(1)], [expected["colour"].detach().sum(1)])  # near-ties may reorder the rows
    assert_builds(tmp_path / "head.onnx", "python")


def test_the_new_kind(tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "circles", KINDS["values"])  # so that the example's entry is removed afterwards
    circles = run_example("A new kind", tmp_path, "docs/changing.md")["KINDS"]["circles"]
    moved = circles.flip(circles.scale(torch.tensor([[10.0, 20, 5]]), 2, 2), 0, (100, 200))
    assert moved.tolist() == [[180, 40, 10]]


def test_changing_the_head_and_padding_its_targets(tmp_path):
    assert "loss_objectness" in run_example("Padded targets", tmp_path)["losses"]
    model = run_example("Any backbone", tmp_path, "docs/changing.md")["model"]
    assert model.roi_heads.strides == [4, 8, 16, 32]
    head, (features, *rest) = run_example("A branch", tmp_path, "docs/changing.md")["head"], head_inputs()
    inputs = [level.repeat(1, 8, 1, 1) for level in features], *rest
    targets = [target | {"tip": target["boxes"][:, :2]} for target in random_targets(classes=3)]
    assert torch.jit.script(head)(*inputs, targets)["loss_tip"] > 0
    assert head(*inputs)["tip"].shape == (2, 100, 2)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\(([^)#]+)", (ROOT / page).read_text())
    assert [link for link in links if not (ROOT / page).parent.joinpath(link).exists()] == []


def test_the_status_table_has_every_op():
    listed = re.findall(r"^\| `(\w+)` \| run", (ROOT / "docs/testing.md").read_text(), re.MULTILINE)
    assert set(listed) == {op for op in op_table() if not op.endswith("_backward")}


def test_the_ops_page_lists_every_op_and_public_name():
    page = (ROOT / "docs/ops.md").read_text()
    names = [op for op in op_table() if not op.endswith("_backward")] + [
        name for name in ops.__all__ if name != "Detections"
    ]
    assert [name for name in names if not re.search(rf"[`.]{name}`", page)] == []


@pytest.mark.parametrize("source", sorted(path.name for path in ROOT.glob("roihead/ops/[a-z]*.py")))
def test_docstrings_name_files_that_exist(source):
    named = re.findall(r"csrc/kernels/\w+|reference/\w+\.py", (ROOT / "roihead/ops" / source).read_text())
    assert [path for path in named if not (ROOT / "roihead" / path).exists()] == []
    assert named or source in ("presets.py", "relation.py")
