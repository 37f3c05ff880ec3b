"""`roihead eval`: scores an ONNX file or an engine on labelled images."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._files import PathLike
from .._hub import local_onnx
from .._output_folder import Earlier, OutputFolder
from ..data.categories import ClassMap
from ..data.labels import LabelOptions, read_dataset
from ..data.sample_reader import print_problem
from ..inference.input_checks import describe_full
from ..inference.predictor import Predictor
from ..inference.tiles import DEFAULT_OVERLAP
from ..inference.user_warnings import warn_user
from ..inference.workers import ImageDetector
from ..structures.dataset import Sample, common_folder
from ..structures.metadata import Metadata
from .evaluator import Evaluator, MatchedImage, match_classes
from .page import Subject
from .report_files import FILE_NAMES, write_report
from .splits import select_samples
from .summary import MAX_WORST_IMAGES, find_worst, summarise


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
    workers: int | None = None,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Scores an ONNX file or an engine. It needs no torch.

    Args:
        path: the ONNX file or the engine.
        data: a folder, a COCO file or a data.yaml.
        split: "train", "val", "test" or "all". By default "val", and all the images where the data has no splits.
            Images that the model was trained on are scored only for "train" and "all".
        output: a folder for report.html, report.json, a plot and pictures of the worst images.
        provider, tile, overlap, bands, value_range, threads: as in `Predictor`.
        oriented: scores an upright model by rotated IoU with the objects' rectangles, as for any oriented model.
        class_map: the data's name for each class that the model calls otherwise, or None to leave it out. Or "order".
        overwrite: deletes an earlier report in `output`, which is otherwise moved to a numbered subfolder.
        format: reads only the labels of this format, such as "coco" or "yolo".
        angles: "degrees" or "radians", for rotated boxes whose angles leave a doubt.
        classes: the class names for labels that have none.
        workers: runs the images in this many processes, each with `threads` threads.
        scheduler: the address of a Dask scheduler, whose workers run the images.

    Returns:
        A dict. `ap`, `ap50` and `ap75` each have the key `bbox` and, where they apply, `segm` and `keypoints`.
        `classes` and `sizes` have the AP of each class and each size, with those keys. `best_f1` has the score
        threshold with the best F1, and its F1, precision and recall, and `class_thresholds` has each class's own. At
        the former, `errors` counts the errors by cause, `confusion` lists the cells of the confusion matrix, and
        `worst` lists the images with the most mistakes. `images` counts the scored images, and `left_out` counts the
        images that could not be read. `trained_on` counts those that were not scored since the model was trained on
        them, and `at_limit` lists those whose confident detections fill the model's limit. `attributes` has each
        attribute's `accuracy`, or its `explained_variance` and `mean_absolute_error`.
    """
    path = local_onnx(path)
    options = LabelOptions(format, angles, classes)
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
    dataset = read_dataset(data, options, keeps_fields=bool(metadata.attributes))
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
            folder.check(FILE_NAMES)
        detector = stack.enter_context(ImageDetector(predictor, reader, workers, scheduler))
        scored, at_limit, kept = _score(samples, detector, evaluator, metadata)

        metrics = evaluator.metrics()
        worst = find_worst(evaluator.matches, metrics.best_f1().threshold)
        left_out = len(samples) - len(scored) + dataset.count_skipped(splits)
        report = summarise(metrics, scored, worst, dataset.class_names(), left_out, trained, at_limit)
        if folder:
            subject = Subject(
                Path(path).name, Path(os.path.abspath(data)).name, common_folder(scored), evaluator.oriented
            )
            if kept:
                worst_images = [kept[index] for index in worst]
            else:
                results = detector.run([scored[index] for index in worst])
                worst_images = [evaluator.match(result.sample, result.detections) for result in results]
            write_report(folder, subject, report, metrics, worst_images, metadata.pixel_format)
    return dataclasses.asdict(report)


def _score(
    samples: Sequence[Sample], detector: ImageDetector, evaluator: Evaluator, metadata: Metadata
) -> tuple[list[Sample], list[str], list[MatchedImage]]:
    """Adds each image's detections to the evaluator.

    Returns:
        The images that could be run, and the paths of any that fill the limit. Then their detections, if the images are
        so few that all may be among the worst. That spares a few huge images a second run.
    """
    scored = []
    at_limit = []
    kept = []
    for result in detector.run(samples):
        if result.detections.fills_limit():
            at_limit.append(result.sample.path)
            warn_user(describe_full(result.sample.path, metadata))
        matched = evaluator.add(result.sample, result.detections)
        scored.append(result.sample)
        if len(samples) <= MAX_WORST_IMAGES:
            kept.append(matched)
    if not scored:
        raise ValueError("no image could be run, so there is no AP")
    return scored, at_limit, kept
