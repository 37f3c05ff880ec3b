"""A scene's place is checked before its tiles run."""

from PIL import Image
from support.commands import run
from support.onnx_models import watch_batches
from support.output_files import PIXELS


def test_a_place_that_geojson_cannot_use_costs_no_tile(tiny_onnx, tmp_path, monkeypatch):
    Image.fromarray(PIXELS).save(tmp_path / "scene.tif")
    (tmp_path / "scene.tfw").write_text("no numbers")
    batches = []
    watch_batches(monkeypatch, batches.append)
    flags = "--tile", 64, "--save", "geojson", "-o", tmp_path / "out"
    status, _, errors = run("detect", tiny_onnx, tmp_path / "scene.tif", *flags)
    assert (status, batches) == (1, [])
    assert "scene.tif: its place on the map cannot be read" in errors
