import pytest
from roihead.export import export_onnx
from support.models import tiny_detector


@pytest.fixture(scope="session")
def tiny_onnx(tmp_path_factory):
    """The file of `tiny_detector()`."""
    path = tmp_path_factory.mktemp("export") / "tiny.onnx"
    export_onnx(tiny_detector(), path, class_names=["nothing", "cat", "dog", "caf\N{LATIN SMALL LETTER E WITH ACUTE}"])
    return path
