"""Runs an exported detector on images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .engine_runner import EngineRunner
from .files import PathLike
from .images import as_planes, make_batch
from .masks import FORMS, finish_masks
from .metadata import sidecar_path
from .onnx_runner import OnnxRunner

_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


class Predictor:
    """Runs an ONNX file in ONNX Runtime, or an engine in TensorRT. It needs no torch, and threads may share it.

    Args:
        masks: the form of a Mask R-CNN's masks. "float" is torchvision's, probabilities [N, 1, H, W]. "bool" is where
            those are at least a half, "rle" the same as a list of COCO's run-length dicts, and "unpasted" is the
            probabilities within each box, [N, 1, M, M].

    Attributes:
        class_names: by label, or None if the export was given none.
    """

    def __init__(self, path: PathLike, *, masks: str = "float") -> None:
        if masks not in FORMS:
            raise ValueError(f"masks must be one of {', '.join(FORMS)}, not {masks!r}")
        self._mask_form = masks
        path = Path(path)
        if not path.is_file():
            raise FileNotFoundError(f"there is no file {path}")
        is_engine = path.suffix.lower() in _ENGINE_SUFFIXES or (path.suffix != ".onnx" and sidecar_path(path).exists())
        self._runner = EngineRunner(path) if is_engine else OnnxRunner(path)
        self._metadata = self._runner.metadata
        if self._metadata.kind != "detector":
            raise ValueError(f"{path} holds a bare RoIHead, which takes features. Predictor needs a whole detector")
        self.class_names = self._metadata.class_names

    def __call__(self, images: Sequence[Any]) -> list[dict[str, Any]]:
        """Detects in a list of images of any sizes: CHW float in 0..1, or HWC uint8 RGB.

        They run as one batch, as in torchvision, or in as few as an engine's profile allows.

        Returns:
            For each image `boxes` [N, 4] in its own pixels, `labels` [N] and `scores` [N], by falling score.
            Where the model has them, also `masks`, `keypoints` [N, K, 3] with `keypoints_scores` [N, K], and the
            outputs of its own branches.
        """
        if len(getattr(images, "shape", ())) == 3:
            raise ValueError("Predictor takes a list of images. Put a single image in a list")
        planes = [as_planes(image, self._metadata.channels, index) for index, image in enumerate(images)]
        step = self._runner.max_batch or max(len(planes), 1)
        return [found for start in range(0, len(planes), step) for found in self._detect(planes[start : start + step])]

    def _detect(self, images: list[NDArray[Any]]) -> list[dict[str, Any]]:
        inputs = make_batch(images, self._metadata, self._runner.least_input)
        outputs = self._runner.run(inputs)
        counts = outputs.pop("count")
        return [
            self._finish(
                {name: value[i, : counts[i]] for name, value in outputs.items()},
                inputs["image_sizes"][i],
                planes.shape[1:],
            )
            for i, planes in enumerate(images)
        ]

    def _finish(self, found: dict[str, Any], size: NDArray[Any], original: tuple[int, ...]) -> dict[str, Any]:
        """One image's detections in its own pixels, and in torchvision's form."""
        ratios = (original / size)[::-1].astype(np.float32)
        boxes = found.pop("boxes") * np.tile(ratios, 2)
        result = {"boxes": boxes, "labels": found.pop("labels").astype(np.int64), **found}
        if "masks" in found:
            aligned = self._metadata.paste == "aligned"
            result["masks"] = finish_masks(found["masks"], boxes, original, aligned, self._mask_form)
        if "keypoints" in found:
            points, scores = np.split(found["keypoints"], [2], axis=2)
            result["keypoints"] = np.concatenate([points * ratios, np.ones_like(scores)], axis=2)
            result["keypoints_scores"] = scores[:, :, 0]
        return result
