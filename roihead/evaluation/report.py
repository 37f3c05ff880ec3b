"""`roihead eval`: scores an ONNX file or an engine on labelled images."""

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .._files import PathLike
from .._output_folder import Earlier, OutputFolder
from ..data.categories import ClassMap
from ..data.drawing import draw
from ..data.images import open_image
from ..data.images.source import ImageError
from ..data.labels import LabelOptions, read_dataset
from ..data.sample_reader import SampleReader, print_problem
from ..inference.input_checks import describe_full
from ..inference.predictor import Predictor
from ..inference.tiles import DEFAULT_OVERLAP
from ..inference.user_warnings import warn_user
from ..structures.dataset import Sample
from .evaluator import Evaluator, match_classes
from .metrics import Metrics, count_mistakes
from .splits import select_samples

_MAX_WORST_IMAGES = 12
_MAX_PICTURE_SIZE = 4000, 4000
_JPEG_QUALITY = 90
_REPORT_NAME = "report.json"
_PLOT_NAME = "precision_recall.png"
_PICTURE_NAMES = [f"worst/{number:02}.jpg" for number in range(1, _MAX_WORST_IMAGES + 1)]

Ap = dict[str, float]  # the AP for each IoU type


@dataclass(frozen=True)
class WorstImage:
    """An image with many mistakes: its counts of missed objects and of wrong detections."""

    file: str
    missed: int
    wrong: int


@dataclass(frozen=True)
class EvaluationReport:
    """The keys of report.json. `evaluate` explains them."""

    images: int
    left_out: int
    trained_on: int
    at_limit: list[str]
    ap: Ap
    ap50: Ap
    ap75: Ap
    classes: dict[str, Ap]
    best_f1: dict[str, float]
    worst: list[WorstImage]


def evaluate(
    path: PathLike,
    data: PathLike,
    *,
    split: str | None = None,
    output: PathLike | None = None,
    provider: str | None = None,
    tile: int | None = None,
    overlap: float = DEFAULT_OVERLAP,
    bands: Sequence[int] | None = None,
    value_range: Sequence[float] | None = None,
    oriented: bool = False,
    class_map: ClassMap | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    format: str | None = None,
    angles: str | None = None,
    classes: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Scores an ONNX file or an engine. It needs no torch.

    Args:
        path: the ONNX file or the engine.
        data: a folder, a COCO file or a data.yaml.
        split: "train", "val", "test" or "all". By default "val", and all the images where the data has no splits.
            Images that the model was trained on are scored only for "train" and "all".
        output: a folder for report.json, a plot of precision against recall, and pictures of the worst images.
        provider, tile, overlap, bands, value_range, threads: as in `Predictor`.
        oriented: scores an upright model by rotated IoU with the objects' rectangles, as for any oriented model.
        class_map: the data's name for each class that the model calls otherwise, or None to leave it out. Or "order".
        overwrite: deletes an earlier report in `output`, which is otherwise moved to a numbered subfolder.
        format: reads only the labels of this format, such as "coco" or "yolo".
        angles: "degrees" or "radians", for rotated boxes whose angles leave a doubt.
        classes: the class names for labels that have none.

    Returns:
        A dict. `ap`, `ap50` and `ap75` each have the key `bbox` and, where they apply, `segm` and `keypoints`.
        `classes` has each class's AP with those keys. `best_f1` has the score threshold with the best F1, and its F1,
        precision and recall. `worst` lists the images with the most mistakes. `images` counts the scored images, and
        `left_out` counts the images that could not be read. `trained_on` counts those that were not scored since the
        model was trained on them, and `at_limit` lists those whose confident detections fill the model's limit.
    """
    dataset = read_dataset(data, LabelOptions(format, angles, classes))
    predictor = Predictor(
        path,
        masks="rle",
        provider=provider,
        threads=threads,
        tile=tile,
        overlap=overlap,
        bands=bands,
        value_range=value_range,
    )
    metadata = predictor.metadata
    class_names = match_classes(dataset, metadata, class_map)
    samples, splits, trained = select_samples(dataset, split, Path(path), metadata.trained_on)
    for line in dataset.describe_skipped(splits) + dataset.describe_notes():
        warnings.warn(line, stacklevel=2)
    evaluator = Evaluator.for_model(metadata, predictor.outputs, samples, class_names, oriented)
    reader = predictor.reader_for(samples, report=warnings.warn)

    with contextlib.ExitStack() as stack:
        folder = None
        if output is not None:
            earlier: Earlier = "delete" if overwrite else "move"
            folder = stack.enter_context(OutputFolder(output, "eval", earlier, report=print_problem))
            folder.check([_REPORT_NAME, _PLOT_NAME, *_PICTURE_NAMES])
        scored, at_limit = _score(samples, reader, predictor, evaluator)

        metrics = evaluator.metrics()
        best_f1 = metrics.best_f1()
        mistakes = [count_mistakes(matches, best_f1.threshold) for matches in evaluator.matches]
        with_mistakes = [index for index, counts in enumerate(mistakes) if sum(counts) > 0]
        worst = sorted(with_mistakes, key=lambda index: sum(mistakes[index]), reverse=True)[:_MAX_WORST_IMAGES]
        scored_classes = [name for name in dataset.class_names() if name in metrics.precisions["bbox"]]
        report = EvaluationReport(
            images=len(scored),
            left_out=len(samples) - len(scored) + dataset.count_skipped(splits),
            trained_on=trained,
            at_limit=at_limit,
            ap=metrics.ap(),
            ap50=metrics.ap(0.5),
            ap75=metrics.ap(0.75),
            classes={name: metrics.class_ap(name) for name in scored_classes},
            best_f1=best_f1._asdict(),
            worst=[WorstImage(scored[index].path, *mistakes[index]) for index in worst],
        )
        if folder:
            names = ["background", *dict.fromkeys([*dataset.class_names(), *class_names.values()])]
            pictures = (_side_by_side(scored[i], predictor, evaluator, names, best_f1.threshold) for i in worst)
            _write_files(folder, report, metrics, pictures)
    return dataclasses.asdict(report)


def _score(
    samples: Sequence[Sample], reader: SampleReader, predictor: Predictor, evaluator: Evaluator
) -> tuple[list[Sample], list[str]]:
    """Adds each image's detections to the evaluator. Returns those images, and the paths of any that fill the limit."""
    scored = []
    at_limit = []
    for sample, image in reader.read(samples):
        try:
            detections = predictor(image)
        except ImageError as error:
            reader.skip(sample.path, error)
            continue
        if detections.fills_limit():
            at_limit.append(sample.path)
            warn_user(describe_full(sample.path, predictor.metadata))
        evaluator.add(sample, detections)
        scored.append(sample)
    if not scored:
        raise ValueError("no image could be run, so there is no AP")
    return scored, at_limit


def _write_files(
    folder: OutputFolder, report: EvaluationReport, metrics: Metrics, pictures: Iterable[Image.Image]
) -> None:
    from .plots import plot_precision  # matplotlib is slow to import

    with folder.write(_REPORT_NAME) as draft:
        draft.write_text(json.dumps(dataclasses.asdict(report), indent=2), encoding="utf-8")
    with folder.write(_PLOT_NAME) as draft:
        plot_precision(metrics, draft)
    for name, picture in zip(_PICTURE_NAMES, pictures, strict=False):
        with folder.write(name) as draft:
            picture.save(draft, quality=_JPEG_QUALITY)


def _side_by_side(
    sample: Sample, predictor: Predictor, evaluator: Evaluator, class_names: list[str], min_score: float
) -> Image.Image:
    """Draws an image's annotations on the left, and its detections on the right.

    The detections are renumbered to index `class_names`, so that a class has one colour on both sides.
    """
    image = open_image(sample.path, predictor.metadata.pixel_format, windowed=True)
    detections = predictor(image)
    detections = detections[(detections.scores >= min_score) & np.isin(detections.labels, list(evaluator.class_names))]
    labels = [class_names.index(evaluator.class_names[label]) for label in detections.labels.tolist()]
    detections["labels"] = np.array(labels, np.int64)
    detections.class_names = class_names
    is_labelled_oriented = any(annotation.oriented_box for annotation in sample.annotations)
    left = draw(image, sample.to_detections(class_names, evaluator.oriented or is_labelled_oriented))
    right = draw(image, detections)
    picture = Image.new("RGB", (left.width + right.width, left.height))
    picture.paste(left, (0, 0))
    picture.paste(right, (left.width, 0))
    picture.thumbnail(_MAX_PICTURE_SIZE)
    return picture
