"""Runs an exported detector on images."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roihead._files import PathLike

from ..format.metadata import is_engine
from .engine_runner import EngineRunner
from .images import as_planes, make_batch, stack_frames
from .masks import FORMS, finish_masks
from .onnx_runner import PROVIDERS, OnnxRunner


class Predictor:
    """Runs an ONNX file in ONNX Runtime, or an engine in TensorRT. It needs no torch, and threads may share it.

    Args:
        masks: the form of a Mask R-CNN's masks. "float" is torchvision's, probabilities [N, 1, H, W]. "bool" is where
            those are at least a half, "rle" the same as a list of COCO's run-length dicts, and "unpasted" is the
            probabilities within each box, [N, 1, M, M].
        provider: "cuda" or "cpu". It is an error if that one does not start. By default CUDA where it is installed.
        score_thresh, nms_thresh: for a file that takes its thresholds as inputs. By default the model's own.

    Attributes:
        class_names: by label, or None if the export was given none.
        metadata: the file's, with the keys of docs/export.md as attributes.
        inputs, outputs: the names of the file's tensors.
        provider: what it runs on: "cuda", "cpu" or "tensorrt". The logger `roihead` tells it too.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        masks: str = "float",
        provider: str | None = None,
        score_thresh: float | None = None,
        nms_thresh: float | None = None,
    ) -> None:
        if masks not in FORMS:
            raise ValueError(f"masks must be one of {', '.join(FORMS)}, not {masks!r}")
        if provider not in (None, *PROVIDERS):
            raise ValueError(f"provider must be one of {', '.join(PROVIDERS)}, not {provider!r}")
        self._mask_form = masks
        path = Path(path)
        if is_engine(path) and provider == "cpu":
            raise ValueError(f"{path} is an engine, which runs only on a GPU. Use the ONNX file")
        self._runner = EngineRunner(path) if is_engine(path) else OnnxRunner(path, provider)
        self.metadata = self._runner.metadata
        if self.metadata.kind != "detector":
            raise ValueError(f"{path} holds a bare RoIHead, which takes features. Predictor needs a whole detector")
        self._takes_frames = "frames" in self._runner.inputs
        self._thresholds = {}
        for name, asked in (("score_threshold", score_thresh), ("iou_threshold", nms_thresh)):
            if asked is not None and name not in self._runner.inputs:
                raise ValueError(f"the thresholds of {path} are built in. Export it again with --threshold-inputs")
            if asked is not None and not 0 <= asked <= 1:
                raise ValueError(f"a threshold must be within 0..1, not {asked}")
            if name in self._runner.inputs:
                self._thresholds[name] = np.array([getattr(self.metadata, name) if asked is None else asked], "float32")
        self.class_names = self.metadata.class_names
        self.inputs, self.outputs = list(self._runner.inputs), list(self._runner.outputs)
        self.provider = self._runner.provider
        logging.getLogger("roihead").info("%s runs on the provider %s", path, self.provider)

    def __call__(self, images: Sequence[Any]) -> list[dict[str, Any]]:
        """Detects in a list of images of any sizes: CHW float in 0..1, or HWC uint8 RGB.

        They run as one batch, as in torchvision, or in as few as the file allows. Frames of one batch share a size.

        Returns:
            For each image `boxes` [N, 4] in its own pixels, `labels` [N] and `scores` [N], by falling score.
            Where the model has them, also `masks`, `keypoints` [N, K, 3] with `keypoints_scores` [N, K], and the
            outputs of its own branches.
        """
        if len(getattr(images, "shape", ())) == 3:
            raise ValueError("Predictor takes a list of images. Put a single image in a list")
        planes = [as_planes(image, self.metadata.channels, index) for index, image in enumerate(images)]
        runs = itertools.groupby(planes, lambda image: self._takes_frames and image.shape)
        step, detections = self._runner.most[0], []
        for run in (list(run) for _, run in runs):
            for start in range(0, len(run), step):
                detections += self._detect(run[start : start + step])
        return detections

    def _detect(self, images: list[NDArray[Any]]) -> list[dict[str, Any]]:
        least = self._runner.least
        if self._takes_frames:
            inputs, sizes = stack_frames(images, least[0]), np.array([image.shape[1:] for image in images])
            self._check_size("the frame", inputs["frames"], slice(1, 3))
        else:
            inputs = make_batch(images, self.metadata, (least[0], *least[2:]))
            sizes = inputs["image_sizes"]
            self._check_size("the resized image", inputs["images"], slice(2, 4))
        outputs = self._runner.run(inputs | self._thresholds)
        counts = outputs.pop("count")
        return [
            self._finish({name: value[i, : counts[i]] for name, value in outputs.items()}, sizes[i], planes.shape[1:])
            for i, planes in enumerate(images)
        ]

    def _check_size(self, what: str, batch: NDArray[Any], axes: slice) -> None:
        least, size, most = self._runner.least[axes], batch.shape[axes], self._runner.most[axes]
        if not all(low <= side <= high for low, side, high in zip(least, size, most, strict=True)):
            taken = " to ".join(dict.fromkeys(f"{height}x{width}" for height, width in (least, most)))
            raise ValueError(
                f"{what} is {size[0]}x{size[1]}, but the model takes {taken}. {self._runner.how_to_resize}"
            )

    def _finish(self, found: dict[str, Any], size: NDArray[Any], original: tuple[int, ...]) -> dict[str, Any]:
        """One image's detections in its own pixels, and in torchvision's form."""
        ratios = (original / size)[::-1].astype(np.float32)
        boxes = found.pop("boxes") * np.tile(ratios, 2)
        result = {"boxes": boxes, "labels": found.pop("labels").astype(np.int64), **found}
        if "masks" in found:
            aligned = self.metadata.paste == "aligned"
            result["masks"] = finish_masks(found["masks"], boxes, original, aligned, self._mask_form)
        if "keypoints" in found:
            points, scores = np.split(found["keypoints"], [2], axis=2)
            result["keypoints"] = np.concatenate([points * ratios, np.ones_like(scores)], axis=2)
            result["keypoints_scores"] = scores[:, :, 0]
        return result
