"""Label images, in which each object has a value or a colour of its own, and 0 is the background."""

import os
import re
from typing import Any

import numpy as np
import pycocotools.mask
from numpy.typing import NDArray
from PIL import Image
from tqdm import tqdm

from ...structures.annotation import Annotation
from ...structures.bands import AS_STORED
from ...structures.masks import decode_rle, find_contours
from ..images import open_image
from ..images.tiff import is_tiff
from .builder import DatasetBuilder
from .folder import Folder

FORMAT = "label-image"
CLASS_NAME = "object"  # the format has no names
_CHECKED_IMAGES = 20
_CHECKED_OBJECTS = 20  # the number of objects that are checked in each image
# If more than this share of the checked objects have several regions, the pixel values must stand for classes.
_MAX_SCATTERED_SHARE = 1 / 3
_NAME_SUFFIX = re.compile(r"(?i)[-_.](cp_masks|masks?|labels?|seg)(?=\.\w+$)")
_LABEL_FOLDER = re.compile(r"(?i)(^|/)(masks|labels)/")


def read(folder: Folder, builder: DatasetBuilder) -> bool:
    """Adds the folder's label images to the builder, and returns whether there were any.

    The label images are removed from `folder.images`, so that they are not taken for images to train on. Raises if a
    sample of the objects suggests that the values number classes, and not objects.
    """
    files = [path for path in folder.images if is_label_image(folder.relative(path))]
    if not files:
        return False
    folder.images = sorted(set(folder.images) - set(files))
    checked = 0
    scattered = []  # the file of each checked object that has several regions
    for index, path in enumerate(tqdm(files, "reading label images", disable=None, leave=False)):
        split = folder.split_of(path)
        values = _read_values(path)
        sample = builder.add_image(_find_image(path, folder), f"the image of {path}", split, values.shape)
        if sample is None:
            continue
        sample.annotations.extend(_to_annotations(values))
        if index < _CHECKED_IMAGES:
            for annotation in sample.annotations[:_CHECKED_OBJECTS]:
                checked += 1
                if len(find_contours(decode_rle(annotation.segmentation))) > 1:
                    scattered.append(path)
    if len(scattered) > _MAX_SCATTERED_SHARE * checked:
        raise ValueError(
            f"{scattered[0]} gives one value to several regions, as many do. Number each object, not its class"
        )
    builder.finish_per_image_format(folder)
    return True


def is_label_image(relative_path: str) -> bool:
    """Tells whether a file lies in `masks` or `labels`, or has a name such as `a_masks.png`."""
    return bool(_NAME_SUFFIX.search(relative_path) or _LABEL_FOLDER.search(relative_path))


def _find_image(label_file: str, folder: Folder) -> str | None:
    name = _NAME_SUFFIX.sub("", folder.relative(label_file))
    cellpose_name = f"{os.path.splitext(name)[0]}_img"
    split = folder.split_of(label_file)
    return folder.find_image(name, label_file, split) or folder.find_image(cellpose_name, label_file, split)


def _read_values(path: str) -> NDArray[Any]:
    """Returns [H, W], with one number for each colour."""
    try:
        if is_tiff(path):
            values = open_image(path, AS_STORED).values()
        else:
            with Image.open(path) as image:  # Pillow keeps a palette image's indices
                if image.format == "JPEG":
                    raise ValueError("JPEG does not keep its values. Save it as PNG or TIFF")
                values = np.atleast_3d(np.asarray(image))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the label image {path}: {error}") from error
    if values.shape[2] < 3:
        return values[:, :, 0]
    # Pack red, green and blue into one number, as 0xRRGGBB.
    colours: NDArray[Any] = values[:, :, :3].astype(np.int32) @ [1 << 16, 1 << 8, 1]
    return colours


def _to_annotations(values: NDArray[Any]) -> list[Annotation]:
    """Finds the run lengths of all objects in one pass over the pixels."""
    pixels = values.ravel("F")  # COCO counts down the columns
    edges = np.flatnonzero(np.concatenate([[True], pixels[1:] != pixels[:-1], [True]]))
    runs = np.column_stack([edges[:-1], edges[1:]])  # the start and the end of each run of one value
    # Drop the background's runs, and group the other runs by value, each group still in the order of the pixels.
    runs = runs[pixels[runs[:, 0]] > 0]
    runs = runs[np.argsort(pixels[runs[:, 0]], kind="stable")]
    _, first_runs = np.unique(pixels[runs[:, 0]], return_index=True)
    annotations = []
    # Splitting at index 0 gives an empty first piece, which is dropped.
    for object_runs in np.split(runs, first_runs)[1:]:
        # COCO's counts are the distances between successive starts and ends, without a last count of 0.
        counts = np.trim_zeros(np.diff(object_runs.ravel(), prepend=0, append=pixels.size), trim="b")
        rle = pycocotools.mask.frPyObjects({"size": values.shape, "counts": counts.tolist()}, *values.shape)
        annotations.append(Annotation(CLASS_NAME, box=()).with_rle(rle))
    return annotations
