"""The docs' examples run, and their links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from roihead.export import export_onnx
from support.cases import assert_agree
from support.commands import assert_builds
from support.models import head_inputs, random_targets
from support.onnx_models import run_session, session

from roihead import ops
from roihead._table import op_table

ROOT = Path(__file__).parents[1]


def run_example(heading, folder):
    """Runs the first Python block under a heading of the training page. TorchScript needs it to be in a file."""
    code = re.search(rf"## {heading}\n.*?```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)[1]
    (folder / "example.py").write_text(code)
    return runpy.run_path(folder / "example.py", run_name=__name__)


def test_the_head_under_your_own_backbone(tmp_path):
    assert set(run_example("Under your own backbone", tmp_path)["losses"]) == {
        "loss_classifier",
        "loss_box_reg",
        "loss_mask",
    }


def test_a_branch_of_your_own_scripts_trains_and_exports(tmp_path):
    head = run_example("A branch of your own", tmp_path)["head"]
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


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))])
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
