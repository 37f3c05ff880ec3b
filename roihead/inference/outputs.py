"""Cuts one image's detections out of a model's padded outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..structures.detections import Detections
from ..structures.metadata import Metadata, Size


def detections_of_image(
    outputs: Mapping[str, NDArray[Any]], index: int, metadata: Metadata, resized_size: Size, image_size: Size
) -> Detections:
    """Returns the detections of one image of a batch in its own pixels, with torchvision's columns and unpasted masks.

    Args:
        outputs: the ONNX file's outputs for the whole batch. `count` says how many rows of each image are valid.
        index: the image's position in the batch.
        metadata: the model's metadata, which says how each column is scaled.
        resized_size, image_size: the image's height and width in the batch, and before it was resized.
    """
    count = outputs["count"][index]
    rows = {name: values[index, :count] for name, values in outputs.items() if name != "count"}
    columns = {"boxes": rows.pop("boxes"), "labels": rows.pop("labels").astype(np.int64), **rows}
    detections = metadata.make_detections(columns, "unpasted")
    for name in detections.mask_columns:
        detections[name] = detections[name][:, None]
    # The file gives (x, y, score). torchvision gives (x, y, 1 for "visible"), and the scores in a separate column.
    if "keypoints" in detections:
        keypoints = detections.keypoints.copy()
        detections["keypoints_scores"] = keypoints[:, :, 2].copy()
        keypoints[:, :, 2] = detections["keypoints_visible"] >= 0.5 if "keypoints_visible" in detections else 1
        detections["keypoints"] = keypoints
    return detections.scale(x=image_size[1] / resized_size[1], y=image_size[0] / resized_size[0])
