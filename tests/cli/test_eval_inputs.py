"""`eval`, `verify` and `Predictor` compare their input with what the model was trained on."""

import dataclasses
import json
import os
import shutil
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import tifffile
from PIL import Image
from support.commands import run
from support.datasets import put
from support.stored import RELEASE

import roihead
from roihead.data.training_images import record_training
from roihead.export import Predictor
from roihead.structures.dataset import Sample

pytestmark = pytest.mark.filterwarnings("ignore:.*fills the limit")

SIZE = 48, 64
SOURCE = "--model", "support.models:tiny_detector"
NAMES = ["cat", "dog", "caf\N{LATIN SMALL LETTER E WITH ACUTE}"]


def pixels_of(number, size=SIZE):
    return np.random.default_rng(number).integers(256, size=(*size, 3), dtype=np.uint8)


def with_metadata(source, path, **changes):
    """Copies an ONNX file with some keys of its metadata changed."""
    model = onnx.load(source)
    [entry] = [entry for entry in model.metadata_props if entry.key == "roihead"]
    entry.value = json.dumps(json.loads(entry.value) | changes)
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def objects(tiny_onnx):
    """For each of 10 images, what the model detects there, as labels. So the right way to score them gives AP 1."""
    predictor = Predictor(tiny_onnx)
    return [predictor(pixels_of(number)) for number in range(10)]


def write_data(folder, objects, numbers, names=NAMES, label_file="labels.json", suffix=".png", convert=lambda x: x):
    images = []
    annotations = []
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        path = folder / f"{number}{suffix}"
        (put if suffix == ".png" else tifffile.imwrite)(path, convert(pixels_of(number)))
        images.append({"id": number, "file_name": path.name})
        for (x1, y1, x2, y2), label in zip(
            objects[number].boxes.tolist(), objects[number].labels.tolist(), strict=True
        ):
            annotations.append({"image_id": number, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]})
    categories = [{"id": id, "name": name} for id, name in enumerate(names, start=1)]
    put(folder / label_file, {"images": images, "annotations": annotations, "categories": categories})
    return folder


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    """That of a model which was trained on the images 0 to 2, and then fine-tuned on 3 to 6, under other names."""
    folder = tmp_path_factory.mktemp("training")
    samples = [Sample(str(folder / f"private-{number}.png"), SIZE, []) for number in range(7)]
    for number in range(7):
        put(folder / f"private-{number}.png", pixels_of(number))
    return dataclasses.asdict(record_training(samples[3:], parent=record_training(samples[:3])))


@pytest.fixture(scope="module")
def trained(tiny_onnx, record, tmp_path_factory):
    return with_metadata(tiny_onnx, tmp_path_factory.mktemp("copy") / "m.onnx", trained_on=record)


def evaluate(model, data, **options):
    """Returns the report, whatever the warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return roihead.evaluate(model, data, **options)


def ap_of(*arguments):
    status, output, errors = run("eval", *arguments, "--json")
    assert status == 0, errors
    return json.loads(output)["bbox"]


def refusal(*arguments):
    status, output, errors = run(*arguments)
    assert (status, output) == (1, "")
    return errors


def test_training_images_are_scored_only_when_asked_for(trained, objects, tmp_path):
    write_data(tmp_path, objects, range(10))
    report = evaluate(trained, tmp_path)
    assert (report["images"], report["trained_on"], report["left_out"]) == (3, 7, 0)
    counts = {split: evaluate(trained, tmp_path, split=split)["images"] for split in ("val", "train", "all")}
    assert counts == {"val": 3, "train": 7, "all": 10}
    assert b"private" not in trained.read_bytes()


@pytest.mark.parametrize("split", ["val", "test"])
def test_training_images_are_left_out_of_a_named_split(split, trained, objects, tmp_path):
    write_data(tmp_path, objects, range(5, 10), label_file=f"{split}.json")
    assert evaluate(trained, tmp_path, split=split)["images"] == 3


def test_nothing_but_training_images_is_refused(trained, objects, tmp_path):
    write_data(tmp_path, objects, range(4))
    for arguments in (["eval", trained, tmp_path, "--json"], ["verify", trained, tmp_path, *SOURCE]):
        assert "was trained on all 4" in refusal(*arguments)
        assert run(*arguments, "--split", "all")[0] == 0


@pytest.mark.parametrize("route", ["folder", "data", "both"])
def test_verify_scores_no_training_image(route, trained, objects, tmp_path):
    """The labels of the training images are wrong here, so the AP is 1 only without them."""
    write_data(tmp_path, [*objects[1:8], *objects[7:]], range(5, 10))
    data = "--data", tmp_path / "labels.json"
    arguments = {"folder": [tmp_path], "data": data, "both": [tmp_path, *data]}[route]
    _, output, _ = run("verify", trained, *arguments, *SOURCE, "--json")
    assert json.loads(output)["ap"]["export"]["box"] == pytest.approx(ap_of(trained, tmp_path)) == 1


def test_a_model_without_its_digests_asks_for_the_split(tiny_onnx, record, objects, tmp_path):
    model = with_metadata(tiny_onnx, tmp_path / "m.onnx", trained_on=record | {"digests": None})
    write_data(tmp_path, objects, range(10))
    errors = refusal("eval", model, tmp_path, "--json")
    assert "--split val" in errors
    assert "--split all" in errors
    assert evaluate(model, tmp_path, split="val")["images"] == 2


@pytest.mark.parametrize("name", ["format_1/detector.onnx", "format_2/oriented.onnx"])
def test_an_older_file_is_scored_on_all_images(name, objects, tmp_path):
    model = RELEASE / name
    class_count = Predictor(model).metadata.num_classes - 1
    kept = [detections[detections.labels <= class_count] for detections in objects]
    write_data(tmp_path, kept, range(3), names=["1", "2", "3"][:class_count])
    assert evaluate(model, tmp_path)["images"] == 3


def test_other_class_names_stop_until_they_are_mapped(tiny_onnx, objects, tmp_path):
    write_data(tmp_path, objects, range(3), names=["kitten", "puppy", "bar"])
    mapping = "--class-map", f"dog=puppy, cat=Kitten,{NAMES[2]}=bar"
    for arguments in (["eval", tiny_onnx, tmp_path, "--json"], ["verify", tiny_onnx, tmp_path, *SOURCE]):
        errors = refusal(*arguments)
        assert "--class-map" in errors
        assert "kitten" in errors
        assert run(*arguments, *mapping)[0] == 0
    assert ap_of(tiny_onnx, tmp_path, *mapping) == ap_of(tiny_onnx, tmp_path, "--class-map", "order") == 1
    assert ap_of(tiny_onnx, tmp_path, "--class-map", f"cat=puppy,dog=bar,{NAMES[2]}=kitten") < 0.2
    assert "names 'cow'" in refusal("eval", tiny_onnx, tmp_path, "--json", "--class-map", "cow=bar")


@pytest.mark.parametrize("names", [["0", "1", "2"], ["class_0", "class_1", "class_2"], ["Cat", "DOG ", "cafe\u0301"]])
def test_no_names_or_other_spellings_need_no_map(names, tiny_onnx, objects, tmp_path):
    assert ap_of(tiny_onnx, write_data(tmp_path, objects, range(3), names)) == 1


def test_objects_with_no_class_are_not_taken_for_the_first_class(tiny_onnx, tmp_path):
    put(tmp_path / "a.png", pixels_of(0))
    put(tmp_path / "a_masks.png", np.pad(np.ones((8, 24), np.uint8), 20))
    assert "--class-map 'cat=object" in refusal("eval", tiny_onnx, tmp_path, "--json")
    assert run("eval", tiny_onnx, tmp_path, "--json", "--class-map", "dog=object")[0] == 0


def test_verify_fails_on_labels_that_it_cannot_use(tiny_onnx, objects, tmp_path):
    write_data(tmp_path, objects, range(3), label_file="val.json")
    (tmp_path / "1.png").unlink()
    status, output, errors = run("verify", tiny_onnx, "--data", tmp_path / "val.json", *SOURCE)
    assert status == 1
    assert "1 of the images could not be read" in output
    assert "1.png" in errors
    put(tmp_path / "val.json", (tmp_path / "val.json").read_text()[:99])
    errors = refusal("verify", tiny_onnx, tmp_path, *SOURCE)
    assert "val.json" in errors
    assert "--no-ap" in errors
    assert run("verify", tiny_onnx, tmp_path, *SOURCE, "--no-ap")[0] == 0


def test_an_image_far_larger_than_any_in_training_needs_a_choice_of_tiles(trained, objects, tmp_path):
    write_data(tmp_path, objects, [7, 8])
    large = np.tile(pixels_of(8), (1, 10, 1))
    put(tmp_path / "8.png", large)
    errors = refusal("eval", trained, tmp_path, "-o", tmp_path / "out")
    assert all(words in errors for words in ("8.png is 48x640", "--tile 64", "--tile 0"))
    assert not (tmp_path / "out").exists()
    for call in (Predictor(trained), lambda image: list(Predictor(trained).stream([image]))):
        for image in (large, tmp_path / "8.png", Image.fromarray(large)):
            with pytest.raises(ValueError, match="tile="):
                call(image)
    assert len(Predictor(trained)(large[:, :200]))
    for tile in (0, 64):
        assert run("eval", trained, tmp_path, "--json", "--tile", tile)[0] == 0


def test_an_absurd_tile_is_named_by_eval(tiny_onnx, objects, tmp_path):
    errors = refusal("eval", tiny_onnx, write_data(tmp_path, objects, [0]), "--json", "--tile", 30000)
    assert errors.count("0.png") == 1
    assert "--tile 0" in errors
    assert "no image could be run" in errors


def to_12_bits(pixels):
    return np.rint(pixels / 255 * 4095).astype(np.uint16)


def to_floats(pixels):
    return np.float32(pixels / 255)


def write_tiffs(folder, objects, numbers, convert):
    write_data(folder, objects, numbers, suffix=".tif")
    for number in numbers:
        tifffile.imwrite(folder / f"{number}.tif", convert(pixels_of(number)), photometric="rgb")
    return folder


@pytest.fixture(scope="module")
def deep_model(tiny_onnx, record, tmp_path_factory):
    path = tmp_path_factory.mktemp("deep") / "m.onnx"
    return with_metadata(tiny_onnx, path, format=2, value_range=[0, 4095], trained_on=record | {"dtypes": ["uint16"]})


@pytest.mark.parametrize(
    ("is_deep", "convert", "value_range"),
    [
        (False, to_12_bits, "0,4095"),
        (False, np.float32, "0,255"),
        (False, lambda pixels: to_floats(pixels) / 1000, "0,0.001"),
        (True, to_floats, "0,1"),
        (True, np.float32, "0,255"),
        (True, lambda pixels: pixels * np.uint16(257), "0,65535"),
        (True, np.uint16, "0,255"),
    ],
)
def test_a_folder_on_another_scale_stops_and_names_the_range(
    is_deep, convert, value_range, tiny_onnx, deep_model, objects, tmp_path
):
    model = deep_model if is_deep else tiny_onnx
    write_tiffs(tmp_path, objects, range(4), convert)
    assert "--range" in refusal("eval", model, tmp_path, "--json")
    assert ap_of(model, tmp_path, "--range", value_range) > 0.9


def test_verify_stops_at_12_bits_and_takes_their_range(tiny_onnx, objects, tmp_path):
    write_tiffs(tmp_path, objects, range(2), to_12_bits)
    assert "--range 0,4095" in refusal("verify", tiny_onnx, tmp_path, *SOURCE)
    assert run("verify", tiny_onnx, tmp_path, *SOURCE, "--range", "0,4095")[0] == 0


@pytest.mark.filterwarnings("error:.*dark")
def test_one_dark_image_stops_no_folder_list_or_stream(tiny_onnx, deep_model, objects, tmp_path):
    write_tiffs(tmp_path, objects, range(3), lambda pixels: pixels * np.uint16(257))
    dark = np.uint16(pixels_of(0))
    tifffile.imwrite(tmp_path / "0.tif", dark)
    assert roihead.evaluate(tiny_onnx, tmp_path)["images"] == 3
    predictor = Predictor(tiny_onnx)
    expected = Predictor(tiny_onnx, value_range=(0, 65535))(dark).scores
    np.testing.assert_allclose(predictor(sorted(tmp_path.glob("*.tif")))[0].scores, expected, atol=1e-4)
    assert len(predictor([dark, dark * 257])) == len(list(predictor.stream([dark * 257, dark]))) == 2
    with pytest.raises(ValueError, match="value_range"):
        predictor([dark, dark])
    Predictor(deep_model)(dark)  # an empty well, to a model that knows the camera's range


def test_one_12_bit_image_among_8_bit_ones_is_named_and_left_out(tiny_onnx, objects, tmp_path):
    write_tiffs(tmp_path, objects, range(3), np.uint8)
    tifffile.imwrite(tmp_path / "1.tif", to_12_bits(pixels_of(1)))
    status, output, errors = run("eval", tiny_onnx, tmp_path, "--json")
    assert (status, json.loads(output)) == (1, {"bbox": 1})
    assert "1.tif" in errors
    assert "--range 0,4095" in errors


@pytest.mark.parametrize("tile", [0, 64])
def test_an_array_of_floats_is_in_0_to_1_or_in_a_known_range(tile, tiny_onnx, deep_model):
    floats = np.float32(pixels_of(0).transpose(2, 0, 1))
    expected = Predictor(tiny_onnx, tile=tile)(pixels_of(0)).scores
    for model, array in [(tiny_onnx, floats), (deep_model, floats), (tiny_onnx, floats / 127.5 - 1)]:
        with pytest.raises(ValueError, match=r"image 0 has floats of .* value_range="):
            Predictor(model, tile=tile)(array)
    for predictor, array in [
        (Predictor(tiny_onnx, tile=tile, value_range=(0, 255)), floats),
        (Predictor(deep_model, tile=tile), floats / 255 * 4095),
        (Predictor(deep_model, tile=tile), floats / 255),
    ]:
        np.testing.assert_allclose(predictor(array).scores, expected, atol=1e-4)


def test_each_image_whose_confident_detections_fill_the_limit_is_named(tiny_onnx, objects, tmp_path):
    write_data(tmp_path, objects, range(3))
    white = np.full((*SIZE, 3), 255, np.uint8)
    put(tmp_path / "1.png", white)
    scores = Predictor(tiny_onnx)(white).scores
    assert len(scores) == len(objects[0]) == 25
    assert scores.min() < 0.5 < objects[0].scores.min()
    full = [str(tmp_path / "0.png"), str(tmp_path / "2.png")]
    warnings.simplefilter("default")
    _, _, errors = run("eval", tiny_onnx, tmp_path, "-o", tmp_path / "out")
    assert json.loads((tmp_path / "out/report.json").read_text())["at_limit"] == full
    assert [line.split()[1] for line in errors.splitlines() if "fills the limit" in line] == full
    with pytest.warns() as caught:
        Predictor(tiny_onnx)(sorted(tmp_path.glob("*.png")))
    assert [str(warning.message).split()[0] for warning in caught] == full


def test_the_page_is_the_same_whether_the_worst_images_are_kept_or_run_again(tiny_onnx, objects, tmp_path, monkeypatch):
    data = write_data(tmp_path / "data", objects[::-1], range(3))
    status, output, _ = run("eval", tiny_onnx, data, "-o", tmp_path / "kept")
    assert status == 0
    assert str(tmp_path / "kept/report.html") in output
    monkeypatch.setattr("roihead.evaluation.report.MAX_WORST_IMAGES", 0)
    report = roihead.evaluate(tiny_onnx, data, output=tmp_path / "again")
    page = (tmp_path / "again/report.html").read_text(encoding="utf-8")
    assert page == (tmp_path / "kept/report.html").read_text(encoding="utf-8")
    assert page.count("data:image/jpeg") == len(report["worst"]) == 3
    assert '"2.png"' in page
    assert str(tmp_path) not in page

    put(tmp_path / "mine/report.html", "the user's")
    assert "report.html would be replaced" in refusal("eval", tiny_onnx, data, "-o", tmp_path / "mine")


def test_eval_loses_no_file_and_never_reads_its_own(tiny_onnx, objects, tmp_path):
    write_data(tmp_path, objects[::-1], range(2))
    put(tmp_path / "worst/01.jpg", "the user's")
    assert "worst/01.jpg would be replaced" in refusal("eval", tiny_onnx, tmp_path, "-o", tmp_path)
    assert (tmp_path / "worst/01.jpg").read_text() == "the user's"
    shutil.rmtree(tmp_path / "worst")

    assert run("eval", tiny_onnx, tmp_path, "-o", tmp_path)[0] == 0
    first = (tmp_path / "report.json").read_text()
    status, _, errors = run("eval", tiny_onnx, tmp_path, "-o", tmp_path, "--split", "all", "--tile", 32)
    assert status == 0
    assert str(tmp_path / "earlier-1") in errors
    assert (tmp_path / "earlier-1/report.json").read_text() == first != (tmp_path / "report.json").read_text()
    assert run("eval", tiny_onnx, tmp_path, "-o", tmp_path, "--overwrite")[0] == 0
    assert (tmp_path / "report.json").read_text() == first
    assert not (tmp_path / "earlier-2").exists()


def test_eval_and_predictor_keep_to_their_threads(tiny_onnx, objects, tmp_path, monkeypatch):
    write_data(tmp_path, objects, [0])
    counts = []
    open_session = onnxruntime.InferenceSession

    def count_threads(model, options, **more):
        counts.append(options.intra_op_num_threads)
        return open_session(model, options, **more)

    monkeypatch.setattr("onnxruntime.InferenceSession", count_threads)
    monkeypatch.setitem(os.environ, "OMP_NUM_THREADS", "1")
    Predictor(tiny_onnx)
    ap_of(tiny_onnx, tmp_path)
    ap_of(tiny_onnx, tmp_path, "--threads", 3)
    assert counts == [1, 1, 3]
