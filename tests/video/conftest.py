import pytest
from support.videos import write_square_finder

from roihead.export import Predictor


@pytest.fixture(scope="session")
def finder(tmp_path_factory):
    return write_square_finder(tmp_path_factory.mktemp("finder") / "finder.onnx")


@pytest.fixture(scope="session")
def predictor(finder):
    return Predictor(finder, provider="cpu", threads=1)


@pytest.fixture(autouse=True)
def _in_an_empty_folder_with_no_proxy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("http_proxy", raising=False)
