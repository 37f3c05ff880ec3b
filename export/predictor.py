"""Runs an exported detector on images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .engine_runner import EngineRunner
from .files import PathLike
from .images import as_planes, make_batch
from .metadata import sidecar_path
from .onnx_runner import OnnxRunner

_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


class Predictor:
    """Runs an ONNX file in ONNX Runtime, or an engine in TensorRT. It needs no torch, and threads may share it.

    Attributes:
        class_names: by label, or None if the export was given none.
    """

    def __init__(self, path: PathLike) -> None:
        path = Path(path)
        if not path.is_file():
            raise FileNotFoundError(f"there is no file {path}")
        is_engine = path.suffix.lower() in _ENGINE_SUFFIXES or (path.suffix != ".onnx" and sidecar_path(path).exists())
        self._runner = EngineRunner(path) if is_engine else OnnxRunner(path)
        self._metadata = self._runner.metadata
        if self._metadata.kind != "detector":
            raise ValueError(f"{path} holds a bare RoIHead, which takes features. Predictor needs a whole detector")
        self.class_names = self._metadata.class_names

    def __call__(self, images: Sequence[Any]) -> list[dict[str, NDArray[Any]]]:
        """Detects in a list of images of any sizes: CHW float in 0..1, or HWC uint8 RGB.

        They run as one batch, as in torchvision, or in as few as an engine's profile allows.

        Returns:
            For each image `boxes` [N, 4] in its own pixels, `labels` [N] and `scores` [N], by falling score.
        """
        if len(getattr(images, "shape", ())) == 3:
            raise ValueError("Predictor takes a list of images. Put a single image in a list")
        planes = [as_planes(image, self._metadata.channels, index) for index, image in enumerate(images)]
        step = self._runner.max_batch or max(len(planes), 1)
        return [found for start in range(0, len(planes), step) for found in self._detect(planes[start : start + step])]

    def _detect(self, images: list[NDArray[Any]]) -> list[dict[str, NDArray[Any]]]:
        inputs = make_batch(images, self._metadata, self._runner.least_input)
        outputs = self._runner.run(inputs)
        results = []
        for index, planes in enumerate(images):
            count = outputs["count"][index]
            ratios = (planes.shape[1:] / inputs["image_sizes"][index])[::-1].astype(np.float32)
            results.append(
                {
                    "boxes": outputs["boxes"][index, :count] * np.tile(ratios, 2),
                    "labels": outputs["labels"][index, :count].astype(np.int64),
                    "scores": outputs["scores"][index, :count],
                }
            )
        return results
