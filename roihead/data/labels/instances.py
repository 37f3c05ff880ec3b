"""Label images, in which each object has a value or a colour of its own, and 0 is the background."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask
from tqdm import tqdm

from ...structures.annotations import Object
from ...structures.bands import AS_STORED
from ...structures.masks import decode, rings
from ..pixels import is_tiff, read_samples
from .folder import Folder
from .labels import Labels

NAME = "object"
_SAMPLE = 20  # of the images, and of the objects of each
_MARKED = re.compile(r"(?i)[-_.](cp_masks|masks?|labels?|seg)(?=\.\w+$)")
_WITHIN = re.compile(r"(?i)(^|/)(masks|labels)/")


def read(folder: Folder, labels: Labels) -> bool:
    """They lie in `masks` or `labels`, or have a name such as `a_masks.png`."""
    files = [x for x in folder.images if _MARKED.search(x) or _WITHIN.search(x[len(folder.root) :])]
    folder.images = sorted(set(folder.images) - set(files))
    scattered, sampled = list[str](), 0
    for number, path in enumerate(tqdm(files, "reading label images", disable=None, leave=False)):
        name, split, values = _MARKED.sub("", path[len(folder.root) :]), folder.split_of(path), _values(path)
        image = folder.image(name, path, split) or folder.image(f"{os.path.splitext(name)[0]}_img", path, split)
        if example := labels.add(image, f"that of {path}", split, values.shape):
            example.objects.extend(_objects(values))
            for item in example.objects[:_SAMPLE] if number < _SAMPLE else ():
                scattered, sampled = scattered + [path] * (len(rings(decode(item.shape))) > 1), sampled + 1
    if 3 * len(scattered) > sampled:
        raise ValueError(
            f"{scattered[0]} gives one value to several regions, as many do. Number each object, not its class"
        )
    if files:
        labels.finish_files(folder)
    return bool(files)


def _values(path: str) -> NDArray[Any]:
    try:
        if is_tiff(path):
            values = np.atleast_3d(read_samples(Path(path), AS_STORED))
        else:
            with Image.open(path) as image:
                if image.format == "JPEG":
                    raise ValueError("JPEG does not keep its values. Save it as PNG or TIFF")
                values = np.atleast_3d(np.asarray(image))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the label image {path}: {error}") from error
    if values.shape[2] < 3:
        return values[:, :, 0]
    colours: NDArray[Any] = values[:, :, :3].astype(np.int32) @ [1 << 16, 1 << 8, 1]
    return colours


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
