"""report.html in a real browser, and report.json, on a case worked by hand."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from support.datasets import detections_of, put
from support.skips import leave_out

from roihead._output_folder import OutputFolder
from roihead.data.images import ImageSource, open_image
from roihead.evaluation.evaluator import Evaluator
from roihead.evaluation.page import Page, Subject
from roihead.evaluation.report_files import write_report
from roihead.evaluation.summary import find_worst, summarise
from roihead.structures.annotation import Annotation
from roihead.structures.bands import Bands
from roihead.structures.dataset import Sample
from roihead.structures.detections import BUILTIN_KINDS, Detections

SIZE = 100, 400
CAT = '</script><img src="a.png" onerror="document.title=1">'
DOG = "<!--<script>$data & 'dog'"
FILE_NAME = "<b onclick=x>&amp;.png"
KINDS = "correct", "missed", "wrong_class", "badly_placed", "duplicate", "background"
# Squares of 40 pixels in a row, each given by its left edge.
OBJECTS = [(CAT, 0), (CAT, 60), (DOG, 120), (DOG, 180), (CAT, 240)]
DETECTIONS = [
    (CAT, 0, 0.9),  # correct
    (CAT, 120, 0.8),  # a dog
    (CAT, 1, 0.7),  # the first cat again
    (DOG, 180, 0.65),  # correct
    (CAT, 80, 0.6),  # an IoU of 1 / 3 with the second cat
    (DOG, 340, 0.5),  # nothing
    (DOG, 120, 0.405),  # correct, which ends the confusion. The best F1 is here, at 2 * 3 / (7 + 5)
    (DOG, 300, 0.2),  # nothing
]
COUNTS = {  # of KINDS
    0: (3, 2, 1, 1, 1, 2),
    0.5: (2, 3, 1, 1, 1, 1),
    0.51: (2, 3, 1, 1, 1, 0),
    1: (0, 5, 0, 0, 0, 0),
}
BEST_COUNTS = 3, 2, 1, 1, 1, 1
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def square(name, left):
    """Returns an object with a mask and two keypoints. Moved by half its side, one keypoint still lies near."""
    outline = [left, 30, left + 40, 30, left + 40, 70, left, 70]
    return Annotation(name, (left, 30, left + 40, 70), [outline], [left + 5, 50, 2, left + 35, 50, 2])


def detections_like(annotations, labels, scores):
    columns = {"boxes": np.array([item.box for item in annotations], float), "labels": np.array(labels)}
    return Detections(columns | {"scores": np.array(scores)}, mask_form="rle")


def summary_of(evaluator, samples):
    metrics = evaluator.metrics()
    worst = find_worst(evaluator.matches, metrics.best_f1().threshold)
    return summarise(metrics, samples, worst, list(evaluator.class_names.values()), 0, 0, []), metrics


def write_case(folder, oriented):
    put(folder / FILE_NAME, np.full((*SIZE, 3), 90, np.uint8))
    sample = Sample(str(folder / FILE_NAME), SIZE, [square(*item) for item in OBJECTS])
    shapes = [square(name, left) for name, left, _ in DETECTIONS]
    labels = [[CAT, DOG].index(item.class_name) for item in shapes]
    detections = detections_like(shapes, labels, [score for *_, score in DETECTIONS])
    if oriented:
        boxes = detections.box_kind.to_oriented(detections.boxes) + np.array([0, 0, 0, 0, 10])
        detections = Detections({**detections, "boxes": boxes}, BUILTIN_KINDS | {"boxes": "oriented"})
    else:
        detections["masks"] = [item.to_rle(SIZE) for item in shapes]
        detections["keypoints"] = np.reshape([item.keypoints for item in shapes], (-1, 2, 3)).astype(float)
        detections["keypoints"][4, :, 0] = 68, 150  # one keypoint is 3 pixels off, and the other far away
    evaluator = Evaluator({0: CAT, 1: DOG}, ["bbox"] if oriented else ["bbox", "segm", "keypoints"], oriented)
    matched = evaluator.add(sample, detections)
    with OutputFolder(folder / "out", "eval", "move", report=print) as output:
        subject = Subject(CAT, DOG, str(folder), oriented)
        write_report(output, subject, *summary_of(evaluator, [sample]), [matched], Bands())
    return folder / "out"


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return {oriented: write_case(tmp_path_factory.mktemp("report"), oriented) for oriented in (False, True)}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        leave_out("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=OFFLINE_FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A tab in which any error fails the test, and so does any request but that for the page."""
    page = browser.new_page(offline=True, viewport={"width": 640, "height": 400})
    problems = []
    requests = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    assert problems == []
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    page.close()


def shown_counts(page):
    """Returns the counts of KINDS in the table of errors, and the counts of the marks that are drawn."""
    script = """kinds => [
        kinds.map(kind => Number(document.getElementById("count-" + kind).textContent)),
        kinds.map(kind => [...document.querySelectorAll(".mark." + kind)]
            .filter(mark => getComputedStyle(mark).display !== "none").length),
    ]"""
    return [tuple(counts) for counts in page.evaluate(script, list(KINDS))]


@pytest.mark.parametrize("oriented", [False, True])
def test_the_figures_worked_by_hand(reports, oriented):
    report = json.loads((reports[oriented] / "report.json").read_text())
    assert report["best_f1"] == pytest.approx({"threshold": 0.405, "f1": 0.5, "precision": 3 / 7, "recall": 0.6})
    assert report["class_thresholds"] == {CAT: 0.9, DOG: 0.405}
    # Cats have a precision of 1 at 34 of the 101 recalls. Dogs have 1 at 51 of them, and 2 / 3 at the others.
    assert report["ap50"]["bbox"] == pytest.approx((34 + 51 + 50 * 2 / 3) / 202)
    assert report["sizes"]["medium"]["bbox"] == report["ap"]["bbox"]
    assert report["sizes"]["small"] == report["sizes"]["large"] == {}
    assert list(report["errors"]) == list(report["ap"])
    for iou_type in report["ap"]:
        assert report["errors"][iou_type] == dict(zip(KINDS, BEST_COUNTS, strict=True))
        cells = {(cell["labelled"], cell["detected"]): cell["count"] for cell in report["confusion"][iou_type]}
        assert cells == {(CAT, CAT): 1, (DOG, DOG): 2, (CAT, None): 2, (None, CAT): 3, (None, DOG): 1}


@pytest.mark.parametrize("tabs", [["Masks", "Keypoints", "Boxes"], ["Oriented boxes"]])
def test_the_slider_updates_the_counts_and_the_marks(reports, page, tabs):
    oriented = "Oriented boxes" in tabs
    page.goto((reports[oriented] / "report.html").as_uri())
    assert shown_counts(page) == [BEST_COUNTS, BEST_COUNTS]
    for tab in tabs:
        page.get_by_role("button", name=tab, exact=True).dispatch_event("click")
        outline = page.locator(".mark.wrong_class path").last.get_attribute("d")
        assert outline.count("M") == (3 if tab == "Keypoints" else 1)
        for threshold, counts in COUNTS.items():
            page.locator("#threshold").fill(str(threshold))
            assert shown_counts(page) == [counts, counts]

    page.locator("#threshold").fill("0.75")
    assert page.locator("#operating-point b").all_text_contents() == ["0.500", "0.200", "0.286"]
    assert page.locator("#matrix tbody th").all_text_contents() == [DOG, CAT, "no object"]
    assert page.locator("#matrix td").all_text_contents() == ["", "1", "1", "", "1", "2", "", "", ""]
    assert page.locator(".tally").text_content() == "4 missed, 1 false, 1 correct"
    bounds = page.locator(".mark.wrong_class path").last.evaluate("path => [path.getBBox().x, path.getBBox().width]")
    assert bounds == pytest.approx([116.8, 46.3] if oriented else [120, 40], abs=0.2)

    page.get_by_role("button", name="Best F1").click()
    page.get_by_label("Missed").uncheck()
    assert shown_counts(page) == [BEST_COUNTS, (3, 0, 1, 1, 1, 1)]


def test_names_stay_text_and_the_classes_sort(reports, page):
    page.goto((reports[False] / "report.html").as_uri())
    assert page.title() == page.locator("h1").text_content() == f"{CAT} on {DOG}"
    assert page.locator("figcaption .file").text_content() == FILE_NAME
    assert page.locator(".mark.wrong_class title").text_content() == f"Wrong class: {CAT} 0.80"
    assert page.locator("img, [onclick], [onerror]").count() == 0
    names = page.locator("#classes tbody th")
    assert names.all_text_contents() == [CAT, DOG]
    cells = page.locator("#classes tbody tr").first.locator("td")
    assert cells.all_text_contents() == ["3", "0.337", "0.337", "0.250", "0.333", "0.900"]
    page.get_by_role("button", name="Objects").click()
    assert names.all_text_contents() == [DOG, CAT]
    names.first.click()
    assert page.locator("#curve-names li").all_text_contents() == ["Mean of classes", DOG]


def test_a_model_that_detects_nothing_gets_its_report(tmp_path):
    put(tmp_path / "a.png", np.zeros(SIZE, np.uint8))
    samples = [Sample(str(tmp_path / "a.png"), SIZE, annotations) for annotations in ([square(CAT, 0)], [])]
    evaluator = Evaluator({1: CAT}, ["bbox", "segm", "keypoints"])
    matched = [evaluator.add(sample, detections_of([])) for sample in samples]
    report, metrics = summary_of(evaluator, samples)
    assert report.errors["keypoints"] == dict.fromkeys(KINDS, 0) | {"missed": 1}
    page = Page(Subject("model", "data", str(tmp_path), False), report, metrics)
    page.add_image(open_image(samples[0].path), matched[0])
    assert page.to_html().count('"kind":"missed"') == 3


class HugeImage(ImageSource):
    """Is white from x 90,000 on, and counts the pixels that are read."""

    size = 100_000, 100_000
    path = None
    pixels_read = 0

    def values(self, window):
        rows, columns = (np.arange(100_000)[part] for part in window)
        self.pixels_read += len(rows) * len(columns)
        return np.tile(np.where(columns >= 90_000, 255, 0).astype(np.uint8)[:, None], (len(rows), 1, 1))

    read = values


@pytest.fixture(scope="module")
def huge_page(tmp_path_factory):
    """Returns the page of a huge image with very many classes, and the image.

    Each of 1,200 objects has its own class, and is detected as the next class. One more, far away, is found.
    """
    folder = tmp_path_factory.mktemp("huge")
    corners = [(95_000 + 15 * x, 95_000 + 15 * y) for x in range(40) for y in range(30)] + [(0, 0)]
    objects = [Annotation(f"c{index}", (x, y, x + 10, y + 10)) for index, (x, y) in enumerate(corners)]
    image = HugeImage()
    sample = Sample(str(folder / "huge.tif"), image.size, objects)
    evaluator = Evaluator({index: item.class_name for index, item in enumerate(objects)})
    matched = evaluator.add(sample, detections_like(objects, [*range(1, 1201), 1200], [0.9] * 1201))
    report_page = Page(Subject("model", "data", str(folder), False), *summary_of(evaluator, [sample]))
    report_page.add_image(image, matched)
    put(folder / "report.html", report_page.to_html())
    return folder / "report.html", image


def test_a_huge_image_with_very_many_classes_gives_a_small_page_of_its_worst_part(huge_page):
    path, image = huge_page
    assert path.stat().st_size < 1_500_000
    assert image.pixels_read <= 1024**2
    [picture] = re.findall(r'data:image/jpeg;base64,([^"]+)', path.read_text(encoding="utf-8"))
    assert np.asarray(Image.open(io.BytesIO(base64.b64decode(picture)))).min() > 250


@pytest.mark.full_size
def test_the_page_says_what_it_has_no_room_for(huge_page, page):
    page.goto(huge_page[0].as_uri())
    assert page.locator(".tally").text_content() == "1,200 missed, 1,200 false, 1 correct"
    assert page.locator("#classes tbody tr").count() == 1000
    assert sum(int(text.replace(",", "") or 0) for text in page.locator("#matrix td").all_text_contents()) == 1201
    assert page.locator(".mark").count() == 500
    assert "1,900 objects and detections are only counted" in page.locator("figcaption").text_content()
