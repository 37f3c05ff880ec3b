"""Scores the file that tuning led to, which may also have been quantised."""

import dataclasses
import importlib.util
import warnings
from collections.abc import Callable
from pathlib import Path

from roihead._native import library_path
from roihead.evaluation.comparison import TOLERANCES
from roihead.inference.predictor import Predictor
from roihead.structures.annotation import IOU_TYPES
from roihead.structures.metadata import Size, Tuning

from .data import TuningData
from .scoring import score
from .search import describe_ap

_TOLERANCE_NAMES = {"float32": "exact", "float16": "reduced", "int8": "int8"}
_FLAGS = {"float32": "the export", "float16": "--half", "int8": "--int8"}


def check_can_score_file(data: TuningData, frame_size: Size | None, has_fallbacks: bool) -> None:
    """Raises, before the work, if the file could not be run on the validation images."""
    if importlib.util.find_spec("onnxruntime") is None:
        raise ModuleNotFoundError("--tune needs ONNX Runtime. Install roihead's extra `cpu` or `gpu`")
    if not has_fallbacks:
        library_path("onnxruntime")  # raises if it was not built
    tile = data.metadata.tile
    sizes = {(tile, tile)} if tile else {sample.size for sample in data.validation}
    if frame_size and sizes != {tuple(frame_size)}:
        height, width = frame_size
        raise ValueError(
            f"the file would take only frames of {height}x{width}, so it cannot be scored on {data.source}. Tune it on "
            "images of that size, or leave out --size"
        )


def score_file(path: Path, data: TuningData, record: Tuning, report: Callable[[str], None]) -> Tuning:
    """Returns the record with the file's APs, which it also reports."""
    predictor = Predictor(path, masks="rle", provider="cpu")
    ap = score(predictor, predictor.outputs, data).ap()
    precision = predictor.metadata.precision
    report(f"The file, in {precision}: {describe_ap(ap, record.source_ap)}")
    allowed = record.max_drop + TOLERANCES[_TOLERANCE_NAMES[precision]]["ap"]
    for iou_type, source_ap in record.source_ap.items():
        if source_ap - ap[iou_type] > allowed:
            warnings.warn(
                f"{_FLAGS[precision]} costs another {record.ap[iou_type] - ap[iou_type]:.4f} of {IOU_TYPES[iou_type]} "
                f"AP. In all that is over the {allowed:g} that `roihead verify` allows",
                stacklevel=2,
            )
    return dataclasses.replace(record, ap=ap)
