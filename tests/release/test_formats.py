"""What users stored with a release still opens, whole, and gives its outputs. support/stored.py wrote these files."""

import functools
import json
import shutil
from pathlib import Path

import onnx
import pytest
import torch
from support.cases import assert_agree
from support.commands import assert_builds, each_kind_of_plugin, run
from support.compare import assert_same_detections
from support.models import full_head
from support.onnx_models import run_session, session
from support.plugins import CppPlugin, PythonPlugin, describe
from support.stored import NAMES

from roihead import _native
from roihead._table import deployable_ops
from roihead.export import Predictor, load_model
from roihead.export.graph.onnx_file import export_onnx
from roihead.models.sources import model_source
from roihead.structures.metadata import Metadata, read_sidecar
from roihead.upgrades import FORMAT_VERSION

FOLDER = Path(__file__).parent / "format_1"
FACTORY = "support.models:tiny_mask_detector"
STORED = torch.load(FOLDER / "expected.pth")
for ops_file in sorted(FOLDER.glob("ops_*.pth")):
    STORED["ops"] |= torch.load(ops_file)
IMAGE = STORED["detector"]["image"]
DETECTIONS = STORED["detector"]["detections"]

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-3)


def test_the_current_format_has_its_files():
    assert FOLDER.with_name(f"format_{FORMAT_VERSION}").is_dir()


@torch.no_grad()
def test_a_checkpoint():
    model = load_model(FACTORY, FOLDER / "checkpoint.pth")
    model.roi_heads.detections_per_img = 5
    assert_same_detections(model([IMAGE.permute(2, 0, 1) / 255]), DETECTIONS)
    assert model_source(FACTORY).build(str(FOLDER / "checkpoint.pth")).class_names == NAMES


@torch.no_grad()
def test_a_scripted_detector():
    extras = {"roihead": ""}
    model = torch.jit.load(FOLDER / "detector.pt", _extra_files=extras)
    assert_same_detections(model([IMAGE.permute(2, 0, 1) / 255])[1], DETECTIONS)
    assert Metadata.from_json(extras["roihead"], "detector.pt").class_names == NAMES


@pytest.mark.parametrize("name", ["head.pth", "head.pt"])
def test_a_head_with_every_branch_detects_and_trains(name):
    head = full_head(detections_per_img=4)
    stored = STORED["head"]
    if name == "head.pt":
        head = torch.jit.load(FOLDER / name)
    else:
        head.load_state_dict(torch.load(FOLDER / name))
    assert_close(head(*stored["inputs"]), stored["outputs"])
    losses = head(*stored["inputs"], stored["targets"])  # of every box, so that chance plays no part
    assert_close(losses, stored["losses"])
    sum(losses.values()).backward()
    assert all(parameter.grad is not None for parameter in head.parameters())


@pytest.mark.filterwarnings("ignore:Running the file's slower")
@pytest.mark.parametrize("library", [True, False])
def test_an_onnx_file(library, monkeypatch):
    if not library:
        monkeypatch.setattr(_native, "find_library", lambda stem: None)
    predictor = Predictor(FOLDER / "detector.onnx")
    assert_same_detections(predictor([IMAGE.numpy()]), DETECTIONS)
    assert predictor.class_names == NAMES


@each_kind_of_plugin
def test_an_onnx_file_builds_an_engine(plugins, tmp_path):
    assert_builds(Path(shutil.copy(FOLDER / "detector.onnx", tmp_path)), plugins)


def test_an_engines_metadata_is_read_whole(tmp_path):
    stored = json.loads(Path(shutil.copy(FOLDER / "sidecar.json", tmp_path / "m.engine.json")).read_text())
    read = json.loads(read_sidecar(tmp_path / "m.engine").to_json())
    assert {key: read[key] for key in stored} == stored


def test_metadata_with_only_the_keys_that_every_file_has():
    rule = {"min_size": 96, "max_size": 150, "fixed_size": None, "filter": "bilinear"}
    text = json.dumps({"format": 1, "kind": "detector", "channels": 3, "size_multiple": 32, "resize": rule})
    assert Metadata.from_json(text, "m.onnx").resize.size_for(50, 70) == (96, 134)


@pytest.mark.parametrize("op", STORED["ops"])
def test_an_onnx_node(op):
    stored = STORED["ops"][op]
    loaded = session(stored["onnx"].numpy().tobytes(), library=True)
    assert_agree(run_session(loaded, stored["inputs"]), stored["outputs"])


@pytest.mark.emulated_only
@pytest.mark.parametrize("kind", [CppPlugin, PythonPlugin])
@pytest.mark.parametrize("op", STORED["ops"])
def test_a_plugins_fields(op, kind):
    stored = STORED["ops"][op]
    plugin = kind.create(op, {name: values.numpy() for name, values in stored["fields"].items()}, at_runtime=True)
    results = [torch.empty(output.shape, dtype=output.dtype) for output in stored["gpu_outputs"]]
    sides = describe(stored["inputs"]), describe(results)
    workspace = torch.empty(plugin.configure(*sides), dtype=torch.uint8)
    plugin.enqueue(*sides, [tensor.data_ptr() for tensor in stored["inputs"] + results], workspace.data_ptr())
    assert_agree(results, stored["gpu_outputs"])


@pytest.mark.parametrize(
    "command",
    [
        "detect m.onnx m.onnx",
        "engine m.onnx",
        "bundle m.onnx",
        "detect m.engine m.onnx",
        "bundle m.engine",
        f"export {FACTORY} --weights m.pth",
    ],
)
def test_a_newer_format_is_refused_by_its_version(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx.load(FOLDER / "detector.onnx")
    newer = FORMAT_VERSION + 1
    model.graph.node[-1].op_type = "AnOpToCome"
    onnx.helper.set_model_props(model, {"roihead": json.dumps({"format": newer, "kind": "a kind to come"})})
    onnx.save(model, "m.onnx")
    Path("m.engine").touch()
    Path("m.engine.json").write_text(model.metadata_props[0].value)
    torch.save({"roihead_format": newer}, "m.pth")
    status, _, errors = run(*command.split(), "-o", "output")
    assert status == 1
    assert f"has format {newer}, and this roihead reads {FORMAT_VERSION}. Upgrade" in errors


def test_keys_that_a_later_release_adds_are_ignored():
    text = (FOLDER / "sidecar.json").read_text()
    later = json.loads(text) | {"to_come": 1}
    later["resize"]["to_come"] = 1
    assert Metadata.from_json(json.dumps(later), "later") == Metadata.from_json(text, "now")


def test_onnxruntime_names_an_op_that_it_lacks():
    model = onnx.load_from_string(STORED["ops"]["nms"]["onnx"].numpy().tobytes())
    [node] = (node for node in model.graph.node if node.domain == "roihead")
    node.op_type = "an_op_to_come"
    with pytest.raises(Exception, match=r"an_op_to_come.* is not a registered"):
        session(model, library=True)


def test_every_op_has_its_stored_node_and_fields():
    """`python -m support.stored NAME` writes those of new ops."""
    assert set(STORED["ops"]) == {op.name for op in deployable_ops()}


def test_a_file_that_resizes_frames_with_standard_nodes(tmp_path):
    assert_same_detections(Predictor(FOLDER / "frames.onnx")([IMAGE.numpy()]), DETECTIONS)
    assert_builds(Path(shutil.copy(FOLDER / "frames.onnx", tmp_path)), "python")


def test_a_scripted_head_exports_with_options(tmp_path):
    head = torch.jit.load(FOLDER / "head.pt")
    features, *rest = STORED["head"]["inputs"]
    export_onnx(head, tmp_path / "m.onnx", threshold_inputs=True, outputs=["class_scores"])
    loaded = session(tmp_path / "m.onnx", library=True)
    thresholds = [torch.tensor([head.score_thresh]), torch.tensor([head.nms_thresh])]
    outputs = run_session(loaded, [*features, *rest, *thresholds])
    detections = dict(zip((value.name for value in loaded.get_outputs()), outputs, strict=True))
    assert_close(
        detections.pop("class_scores").gather(2, detections["labels"][..., None].long())[0, 0, 0],
        detections["scores"][0, 0],
    )
    assert_close(detections, STORED["head"]["outputs"])
