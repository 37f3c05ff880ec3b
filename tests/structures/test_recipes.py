"""Each recipe of docs/recipes.md runs, on a model that finds a red, a green and a blue square."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
RECIPES = dict(re.findall(r"^#+ ([^\n]+)\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
CORNERS = [(10, 38), (130, 40), (70, 60)]  # x and y of squares with a side of 20


@pytest.fixture
def videos():
    pytest.importorskip("av", reason="the squares' module needs PyAV")
    from support import videos

    return videos


@pytest.fixture
def run_recipe(videos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    videos.write_square_finder("model.onnx")
    photo = np.zeros((videos.HEIGHT, videos.WIDTH, 3), np.uint8)
    for channel, (x, y) in enumerate(CORNERS):
        photo[y : y + 20, x : x + 20, channel] = 255
    Image.fromarray(photo).save("photo.jpg", quality=100, subsampling=0)

    def run(heading):
        variables = {}
        exec(RECIPES["Recipes"] + RECIPES[heading], variables)
        return variables

    return run


def test_every_recipe_is_short_and_has_a_test():
    assert len(RECIPES) == PAGE.count("```python")
    for heading, code in RECIPES.items():
        assert len(code.splitlines()) <= 5
        assert heading == "Recipes" or f'run_recipe("{heading}")' in Path(__file__).read_text()


def test_count(run_recipe):
    assert run_recipe("Count by class")["counts"] == {"square": 3}


def test_crop(run_recipe):
    run_recipe("Crop")
    for number, colour in enumerate(255 * np.eye(3)):
        np.testing.assert_allclose(Image.open(f"crop_{number}.png"), np.tile(colour, (20, 20, 1)), atol=4)


def test_draw(run_recipe):
    run_recipe("Draw")
    is_changed = (np.asarray(Image.open("drawn.png")) != np.asarray(Image.open("photo.jpg"))).any(2)
    assert all(is_changed[y + 19, x : x + 20].all() for x, y in CORNERS)


def test_dataframe(run_recipe):
    pytest.importorskip("pandas", reason="needs pandas")
    assert run_recipe("A DataFrame")["widths"].to_dict() == {"square": 20}


def test_json(run_recipe):
    objects = json.loads(run_recipe("JSON for an upload")["reply"])
    assert [item["box"] for item in objects] == [[x, y, x + 20, y + 20] for x, y in CORNERS]


def test_supervision(run_recipe):
    pytest.importorskip("supervision", reason="needs supervision")
    run_recipe("supervision's annotators")
    is_changed = (np.asarray(Image.open("corners.png")) != np.asarray(Image.open("photo.jpg"))).any(2)
    assert all(is_changed[y, x] for x, y in CORNERS)


def test_tracking(run_recipe, videos):
    pytest.importorskip("trackers", reason="needs the extra `track`")
    videos.write_crossing("clip.mp4", frames=6)
    assert sorted(run_recipe("Track a video")["detections"].track_id) == [1, 2, 3]
    assert len(list(Path().glob("0*.jpg"))) == 6
