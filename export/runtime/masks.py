"""Predictor's masks: pasted by the same kernel as in torch, through the C API."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roihead._table import Kernel, Tensor, op_table

FORMS = ("float", "bool", "rle", "unpasted")
_THRESHOLD = 0.5


def _view(array: NDArray[Any]) -> Tensor:
    return Tensor.of(
        array.ctypes.data, array.dtype.name, array.shape, [step // array.itemsize for step in array.strides]
    )


def _paste(masks: NDArray[Any], boxes: NDArray[Any], size: Sequence[int], aligned: bool, binary: bool) -> NDArray[Any]:
    op = op_table()["paste_binary_masks" if binary else "paste_masks"]
    kernel = Kernel(op, [[aligned], [_THRESHOLD]] if binary else [[aligned]], on_cuda=False)
    inputs = [_view(masks), _view(boxes), Tensor.of(0, "float32", (0, *size), (0, 0, 0))]
    pasted = np.empty((len(masks), *size), bool if binary else np.float32)
    workspace = np.empty(kernel.workspace_bytes(inputs), np.uint8)
    kernel.run(inputs, [_view(pasted)], workspace.ctypes.data)
    return pasted


def finish_masks(masks: NDArray[Any], boxes: NDArray[Any], size: Sequence[int], aligned: bool, form: str) -> Any:
    """From [N, M, M] probabilities within `boxes` to one of FORMS, for an image of this height and width."""
    if form == "unpasted":
        return masks[:, None]
    if form != "rle":
        return _paste(masks, boxes, size, aligned, binary=form == "bool")[:, None]
    # One at a time, so that only one is ever held at full size.
    rows = range(len(masks))
    return [run_lengths(_paste(masks[row, None], boxes[row, None], size, aligned, binary=True)[0]) for row in rows]


def run_lengths(mask: NDArray[np.bool_]) -> dict[str, Any]:
    """COCO's encoding of one [H, W] mask, ready for JSON."""
    from pycocotools.mask import encode

    return {"size": list(mask.shape), "counts": encode(np.asfortranarray(mask.view(np.uint8)))["counts"].decode()}
