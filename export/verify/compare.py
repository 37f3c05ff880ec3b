"""Runs the source model and its export, and compares their detections and their APs."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from roihead.converters import convert, library_of
from roihead.data.images import ArrayImage, ImageSource
from roihead.data.images.pixels import to_uint8
from roihead.data.sample_reader import print_problem
from roihead.detector import Detector
from roihead.evaluation.comparison import TOLERANCES, pair_up
from roihead.evaluation.evaluator import Evaluator
from roihead.inference.predictor import Predictor
from roihead.models.overrides import Overrides
from roihead.structures.annotation import IOU_TYPES
from roihead.structures.detections import Detections
from roihead.structures.metadata import Metadata

from ..graph.inputs import describe
from ..torch_predictor import TorchPredictor
from .inputs import VerifyInputs
from .report import ImagePair, VerifyReport

_MAX_UNMATCHED_SHOWN = 5
_MAX_TUNED_GAIN = 0.02  # tuning may raise an AP a little. A larger gain than the file records points to another source


class _Side:
    """Runs and times one side of the comparison: the source model or the export.

    The first image is run twice, so that the cost of warming up is not timed.
    """

    def __init__(self, detect: Callable[[ImageSource], Detections], evaluator: Evaluator) -> None:
        self._detect = detect
        self.evaluator = evaluator
        self.seconds: list[float] = []

    def detect(self, image: ImageSource) -> Detections:
        if not self.seconds:
            self._detect(image)
        start = time.perf_counter()
        detections = self._detect(image)
        self.seconds.append(time.perf_counter() - start)
        return detections

    def ap(self) -> dict[str, float]:
        return {IOU_TYPES[name]: value for name, value in self.evaluator.metrics().ap().items()}


def verify(
    model: nn.Module, predictor: Predictor, inputs: VerifyInputs, chosen_tolerances: Mapping[str, float]
) -> VerifyReport:
    """Compares a source model with its export.

    Args:
        model: the source model. It is moved to the CPU, and may be given the export's sizes and thresholds.
        predictor: runs the export. It must give masks as "rle", and use tiles only if it was tuned on tiles.
        inputs: the images to compare on.
        chosen_tolerances: replace the default tolerances of the same names. `TOLERANCES` explains the names.
    """
    metadata = predictor.metadata
    model, settings_from_export = _with_settings_of_export(model, predictor)
    torch_predictor = TorchPredictor(model, metadata)

    def detect_in_source(image: ImageSource) -> Detections:
        if "frames" in predictor.inputs:  # such a file sees only 8 bits
            image = ArrayImage(to_uint8(image.read()))
        return torch_predictor(image)

    def make_evaluator() -> Evaluator:
        return Evaluator.for_model(metadata, predictor.outputs, inputs.labelled, inputs.class_names)

    source = _Side(detect_in_source, make_evaluator())
    export = _Side(predictor, make_evaluator())
    samples = inputs.labelled + inputs.unlabelled
    reader = predictor.reader_for(samples, report=print_problem)
    labelled_paths = {sample.path for sample in inputs.labelled}

    # One side runs after the other, since each runtime's idle threads would slow the other's.
    exported = {sample.path: export.detect(_decoded(image)) for sample, image in reader.read(samples)}
    pairs = []
    for sample, image in reader.read([sample for sample in samples if sample.path in exported]):
        source_detections = source.detect(_decoded(image))
        export_detections = exported[sample.path]
        for pair in pair_up(source_detections, export_detections):
            pairs.append(ImagePair(**dataclasses.asdict(pair), file=sample.path, name=metadata.name_of(pair.label)))
        if sample.path in labelled_paths:
            source.evaluator.add(sample, source_detections)
            export.evaluator.add(sample, export_detections)
    if not pairs:
        raise ValueError("nothing was detected, so nothing was compared. Give images with objects that the model knows")

    tolerances = _default_tolerances(predictor) | dict(chosen_tolerances)
    agreeing = sum(pair.agrees(tolerances) for pair in pairs)
    ap = {"export": export.ap(), "source": source.ap()} if inputs.labelled else {}
    failures = []
    unreadable = len(reader.failed) + inputs.left_out
    if unreadable:
        failures.append(f"{unreadable} of the images could not be read")
    if agreeing < tolerances["share"] * len(pairs):
        failures.append(f"fewer than {tolerances['share']:.0%} of the detections agree")
    for name, source_ap in ap.get("source", {}).items():
        drop = source_ap - ap["export"][name]
        if drop > tolerances["ap"] or -drop > tolerances["ap"] + _allowed_gain(metadata):
            failures.append(f"the {name} APs differ by more than {tolerances['ap']}")

    matched = [pair for pair in pairs if not pair.only_in]
    unmatched = sorted((pair for pair in pairs if pair.only_in), key=lambda pair: pair.score, reverse=True)
    compared = matched[0].differences if matched else ()
    return VerifyReport(
        passed=not failures,
        failures=failures,
        provider=predictor.provider,
        precision=metadata.precision,
        tuning=metadata.tuning.changes if metadata.tuning else [],
        settings_from_export=settings_from_export,
        tolerances=tolerances,
        images=len(source.seconds),
        detections=len(pairs),
        matched=len(matched),
        agreeing=agreeing,
        worst={name: max(matched, key=lambda pair: pair.differences[name]) for name in compared},
        unmatched=unmatched[:_MAX_UNMATCHED_SHOWN],
        ap=ap,
        latency_ms={
            "export": 1000 * statistics.median(export.seconds),
            "source": 1000 * statistics.median(source.seconds),
        },
    )


def _decoded(image: ImageSource) -> ImageSource:
    """Reads an image's pixels with its bands and range applied, so that this work is not part of the timed call."""
    return ArrayImage(image.read())


def _allowed_gain(metadata: Metadata) -> float:
    """Returns by how much more than its tolerance the export's AP may pass its source's."""
    tuning = metadata.tuning
    if tuning is None or not metadata.is_tuned:
        return 0
    gains = [ap - tuning.source_ap.get(iou_type, ap) for iou_type, ap in tuning.ap.items()]
    return max([0, *gains]) + _MAX_TUNED_GAIN


def _default_tolerances(predictor: Predictor) -> dict[str, float]:
    """Returns the tolerances for this export. A tuned one is judged by AP alone, and may lose its `max_drop`."""
    tolerances = _tolerances_of_precision(predictor)
    metadata = predictor.metadata
    if metadata.tuning is None or not metadata.is_tuned:
        return tolerances
    return TOLERANCES["int8"] | {"share": 0.0, "ap": round(metadata.tuning.max_drop + tolerances["ap"], 6)}


def _tolerances_of_precision(predictor: Predictor) -> dict[str, float]:
    """Returns the tolerances for an untuned export. They are exact only for float32 on a CPU, resized alike."""
    metadata = predictor.metadata
    if metadata.precision == "int8":
        return TOLERANCES["int8"]
    assert metadata.resize is not None
    resizes_alike = "frames" not in predictor.inputs or metadata.exact_frames or metadata.resize.filter == "bilinear"
    is_exact = metadata.precision == "float32" and predictor.provider == "cpu" and resizes_alike
    return TOLERANCES["exact" if is_exact else "reduced"]


def _with_settings_of_export(model: nn.Module, predictor: Predictor) -> tuple[nn.Module, dict[str, Any]]:
    """Returns the model to compare with, and the settings that the export changed.

    If the export changed no setting, a torchvision model is not converted, so that the comparison is with the original.
    """
    detector = model if isinstance(model, Detector) else convert(model)
    source_metadata = describe(detector, class_names=None)
    export_metadata = predictor.metadata
    if export_metadata.num_classes not in (None, source_metadata.num_classes):
        raise ValueError(
            f"the source has {source_metadata.num_classes} classes, but the export {export_metadata.num_classes}"
        )
    for name in ("masks", "keypoints"):
        if (name in detector.roi_heads.output_names) != (name in predictor.outputs):
            raise ValueError(f"only one of the source and the export has {name}")
    if [item.name for item in source_metadata.attributes or ()] != [
        item.name for item in export_metadata.attributes or ()
    ]:
        raise ValueError("the source and the export have different attributes")
    if source_metadata.oriented != export_metadata.oriented:
        raise ValueError("only one of the source and the export is oriented")
    if export_metadata.tuning is not None:  # the source must not lose what tuning dropped
        export_metadata = dataclasses.replace(export_metadata, max_proposals=export_metadata.tuning.source_proposals)
    changes = Overrides.from_metadata(export_metadata).differences_from(Overrides.from_metadata(source_metadata))
    if changes or library_of(model) != "torchvision":
        model = Overrides(**changes).apply(detector)
    return model.to("cpu", torch.float32).eval(), changes
