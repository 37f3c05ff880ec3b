"""Detection in a mosaic of the nuclei, beside SAHI with the same ONNX file and tile size. Each side runs once."""

import importlib.util
import runpy
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

import roihead
from roihead.data.coco import CocoFile, result_rows
from roihead.structures.masks import CroppedMask, encode

from .detectors import trained
from .report import times
from .workloads import Setup

COLUMNS = ["Mosaic", "roihead, s", "Box AP", "Mask AP", "SAHI, s", "Box AP", "Mask AP", "Ratio"]
TILE, OVERLAP = 256, 0.2


def beside_sahi(setup: Setup) -> Iterator[list[str]]:
    """The smaller mosaic has about a tenth of the area."""
    mosaic = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "support" / "mosaics.py"))["mosaic"]
    for _, stock, data in list(trained(setup, "val"))[1:]:
        with tempfile.TemporaryDirectory() as folder:
            roihead.export.export_onnx(stock, model := Path(folder, "m.onnx"))
            for rows, columns in setup.mosaics:
                mosaic(data.folder, image := Path(folder, "a.tif"), rows, columns)
                truth, pixels = CocoFile(image.with_suffix(".json")), tifffile.imread(image)
                row, seconds = [f"{pixels.shape[0]:,}\N{MULTIPLICATION SIGN}{pixels.shape[1]:,}"], list[float]()
                for side in (_ours, _sahi) if importlib.util.find_spec("sahi") else (_ours,):
                    took, results = side(model, pixels)
                    aps = truth.average_precision(results, [1])
                    row, seconds = [*row, f"{took:.1f}", f"{aps['box']:.3f}", f"{aps['mask']:.3f}"], [*seconds, took]
                if len(seconds) == 1:
                    print("No peer for tiles: install sahi", file=sys.stderr)
                yield [*row, *([times(seconds[1] / seconds[0])] if len(seconds) > 1 else [""] * 4)]


def _ours(model: Path, pixels: Any) -> tuple[float, list[dict[str, Any]]]:
    predictor, start = roihead.export.Predictor(model, tile=TILE, overlap=OVERLAP), time.perf_counter()
    [found] = predictor([pixels])
    return time.perf_counter() - start, result_rows(found, 1, {1: {"id": 1, "name": "nucleus"}})


def _sahi(model: Path, pixels: Any) -> tuple[float, list[dict[str, Any]]]:
    """As its own wrappers do, this hands it each tile's masks as outlines. Its merge has its defaults."""
    import cv2
    from sahi.models.base import DetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.prediction import ObjectPrediction
    from sahi.utils.cv import get_coco_segmentation_from_bool_mask

    class Wrapper(DetectionModel):  # type: ignore[misc]
        def load_model(self) -> None:
            self.model = roihead.export.Predictor(model, masks="bool")

        def perform_inference(self, image: Any) -> None:
            [self._original_predictions] = self.model([np.asarray(image)])

        def _create_object_prediction_list_from_original_predictions(
            self, shift_amount_list: Any = None, full_shape_list: Any = None
        ) -> None:
            found, place = self._original_predictions, {"shift_amount": np.ravel(shift_amount_list).tolist()}
            place |= {"full_shape": np.ravel(full_shape_list).tolist()}
            shapes = (get_coco_segmentation_from_bool_mask(mask[0]) for mask in found["masks"])
            self._object_prediction_list_per_image = [
                [
                    ObjectPrediction(box.tolist(), 1, "nucleus", shape, float(score), **place)
                    for box, score, shape in zip(found["boxes"], found["scores"], shapes, strict=True)
                    if shape
                ]
            ]

    wrapper, start = Wrapper(confidence_threshold=0.05, device="cpu"), time.perf_counter()
    tiles = {"slice_height": TILE, "slice_width": TILE, "overlap_height_ratio": OVERLAP, "overlap_width_ratio": OVERLAP}
    found = get_sliced_prediction(pixels, wrapper, **tiles, perform_standard_pred=False, verbose=0)
    seconds, rows = time.perf_counter() - start, []
    for item in found.object_prediction_list:
        outlines = [np.rint(outline).astype(np.int32).reshape(-1, 2) for outline in item.mask.segmentation]
        (left, top), (right, bottom) = np.concatenate(outlines).min(0), np.concatenate(outlines).max(0) + 1
        inside = cv2.fillPoly(np.zeros((bottom - top, right - left), np.uint8), outlines, [1], offset=(-left, -top))
        shape = encode(
            CroppedMask(inside > 0, top, left), pixels.shape[:2]
        )  # as SAHI fills them, without a whole image
        rows.append(
            {
                "image_id": 1,
                "category_id": 1,
                "score": item.score.value,
                "bbox": item.bbox.to_xywh(),
                "segmentation": shape,
            }
        )
    return seconds, rows
