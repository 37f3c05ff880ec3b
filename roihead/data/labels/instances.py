"""Label images, in which each object has a value or a colour of its own, and 0 is the background."""

import re
from typing import Any

import numpy as np
from contourpy import contour_generator
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask
from tqdm import tqdm

from ..objects import Object
from .folder import Folder
from .labels import Labels

NAME = "object"
_MARKED = re.compile(r"(?i)[-_.](cp_masks|masks?|labels?|seg)(?=\.\w+$)")
_WITHIN = re.compile(r"(?i)(^|/)(masks|labels)/")


def read(folder: Folder, labels: Labels) -> bool:
    """They lie in `masks` or `labels`, or have a name such as `a_masks.png`."""
    files = [x for x in folder.images if _MARKED.search(x) or _WITHIN.search(x[len(folder.root) :])]
    folder.images = sorted(set(folder.images) - set(files))
    joined, has_several = None, False
    for path in tqdm(files, "reading label images", disable=None, leave=False):
        name, split = _MARKED.sub("", path[len(folder.root) :]), folder.split_of(path)
        values = _values(path)
        if example := labels.add(folder.image(name, path, split), f"that of {path}", split, values.shape):
            example.objects.extend(_objects(values))
            has_several |= len(example.objects) > 1
            if not has_several and not joined and _parts(values) > 1:
                joined = path
    if joined and not has_several:
        raise ValueError(f"{joined} gives one value to several regions, so it marks a class. Number each object")
    if files:
        labels.finish_files(folder)
    return bool(files)


def _values(path: str) -> NDArray[Any]:
    try:
        with Image.open(path) as image:
            if image.format == "JPEG" or getattr(image, "n_frames", 1) > 1:
                raise ValueError("it must be one page, in a format that keeps its values, such as PNG or TIFF")
            values = np.atleast_3d(np.asarray(image))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the label image {path}: {error}") from error
    if values.shape[2] < 3:
        return values[:, :, 0]
    colours: NDArray[Any] = values[:, :, :3].astype(np.int32) @ [1 << 16, 1 << 8, 1]
    return colours


def _parts(values: NDArray[Any]) -> int:
    return len(contour_generator(z=np.pad(values > 0, 1), fill_type="OuterOffset").filled(0.5, 2)[0])


def _objects(values: NDArray[Any]) -> list[Object]:
    """All their run lengths come from one pass over the pixels."""
    flat = values.ravel("F")
    edges = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1], [True]]))
    runs = np.column_stack([edges[:-1], edges[1:]])[flat[edges[:-1]] > 0]
    runs = runs[np.argsort(flat[runs[:, 0]], kind="stable")]
    objects = []
    for own in np.split(runs, np.unique(flat[runs[:, 0]], return_index=True)[1])[1:]:
        counts = np.trim_zeros(np.diff(own.ravel(), prepend=0, append=flat.size), "b")
        shape = mask.frPyObjects({"size": values.shape, "counts": counts.tolist()}, *values.shape)
        x, y, width, height = mask.toBbox(shape).tolist()
        objects.append(Object(NAME, (x, y, x + width, y + height), shape))
    return objects
