"""Answers a batch of requests for detections, each as if it had come alone. Nothing here needs Triton."""

import collections
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from roihead.data.images import ImageSource
from roihead.inference.predictor import Predictor
from roihead.structures.detections import Detections
from roihead.structures.metadata import Size

from .settings import Settings
from .uploads import check_upload

IMAGE_INPUT = "image"

Reply = dict[str, NDArray[Any]] | Exception  # the outputs by name. A ValueError is the client's fault


@dataclass(frozen=True)
class Request:
    """The encoded images of one request, which must be just one, and its parameters as a JSON object."""

    images: Sequence[bytes]
    parameters: bytes = b"{}"


class _Selection(msgspec.Struct, forbid_unknown_fields=True):
    """The parameters that choose among the detections. Each is named as in a call of a `Predictor`."""

    score_thresh: float | dict[str, float] | Literal["best"] | None = None
    classes: list[str | int] | None = None


class Service:
    """Runs a bundled model on encoded images.

    Args:
        folder: the folder of the model's version, which holds its file.
        settings: `Settings` as JSON.
        device: as in `Predictor`.
    """

    def __init__(self, folder: Path, settings: str, device: str) -> None:
        self._settings = msgspec.json.decode(settings, type=Settings)
        self._predictor = Predictor(
            folder / self._settings.file,
            masks="rle",
            device=device,
            threads=self._settings.threads,
            tile=self._settings.tile,
            overlap=self._settings.overlap,
            bands=self._settings.bands,
            value_range=self._settings.value_range,
        )

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        """Returns a reply for each request. A request that fails changes no other's reply."""
        replies: dict[int, Reply] = {}
        batches: dict[tuple[Size, str], dict[int, ImageSource]] = collections.defaultdict(dict)
        selections: dict[int, _Selection] = {}
        for index, request in enumerate(requests):
            try:
                selections[index] = _read_selection(request.parameters)
                image = self._decode(request.images)
                batches[self._input_size(image), repr(selections[index])][index] = image
            except Exception as error:
                replies[index] = error
        for batch in batches.values():
            selection = selections[next(iter(batch))]
            replies.update(zip(batch, self._detect(list(batch.values()), selection), strict=True))
        return [replies[index] for index in range(len(requests))]

    def _decode(self, images: Sequence[bytes]) -> ImageSource:
        if len(images) != 1:
            raise ValueError(f"a request takes one image, not {len(images)}. Send each in a request of its own")
        [data] = images
        try:
            check_upload(data, self._settings.max_pixels, self._predictor.metadata.tile)
        except Exception as error:  # decoders raise errors of many types for a damaged header
            raise ValueError(f"cannot use the image: {error}") from error
        return self._predictor.open_image(data)

    def _input_size(self, image: ImageSource) -> Size:
        """Returns the padded size that an image has alone. More padding would change its detections."""
        metadata = self._predictor.metadata
        assert metadata.resize is not None
        return metadata.padded(metadata.resize.size_for(*image.size))

    def _detect(self, images: list[ImageSource], selection: _Selection) -> list[Reply]:
        """Runs the images as one batch. If that fails it runs each alone, so that only the culprit gets the error."""
        try:
            results = self._predictor(images, score_thresh=selection.score_thresh, classes=selection.classes)
            return [_outputs(detections, image.size) for detections, image in zip(results, images, strict=True)]
        except Exception as error:
            if len(images) == 1:
                return [error]
        return [reply for image in images for reply in self._detect([image], selection)]


def _read_selection(parameters: bytes) -> _Selection:
    """Reads a request's parameters. Triton carries no lists or objects in them, so those come as JSON in a string."""
    try:
        values = json.loads(parameters)
        score_thresh = values.get("score_thresh")
        if isinstance(score_thresh, str) and score_thresh != "best":
            values["score_thresh"] = json.loads(score_thresh)
        classes = values.get("classes")
        if classes is not None:
            values["classes"] = json.loads(classes) if str(classes).startswith("[") else [classes]
        return msgspec.convert(values, _Selection)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(
            f'cannot read the parameters: {error}. score_thresh must be a number, "best" or JSON such as '
            '{"cat": 0.7}, and classes must be one class or JSON such as ["cat", "dog"]'
        ) from error


def _outputs(detections: Detections, image_size: Size) -> dict[str, NDArray[Any]]:
    """Returns the outputs that `config.encoded_outputs` declares, each with a batch axis of one."""
    columns = dict(detections)
    for name in detections.mask_columns:
        columns[name] = _strings([json.dumps(rle) for rle in detections[name]])
    for name, column in detections.items():
        if isinstance(column, np.ndarray) and column.dtype.kind == "U":
            columns[name] = _strings(column.tolist())
    columns["names"] = _strings(detections.names)
    columns["image_size"] = np.array(image_size, np.int32)
    columns["limit_reached"] = np.array([detections.fills_limit()])
    return {name: np.ascontiguousarray(values[None]) for name, values in columns.items()}


def _strings(texts: Sequence[str]) -> NDArray[np.object_]:
    return np.array([text.encode() for text in texts], object)
