"""Reads a data set and reduces it to what tests of the label formats compare."""

import numpy as np
from pycocotools.mask import decode

from roihead.data.labels import LabelOptions, read_dataset
from roihead.data.labels.folder import stem_of
from roihead.structures.dataset import annotations_of

SIZE = (48, 64)
BLANK = np.zeros(SIZE, np.uint8)
CAT = ("cat", [10, 10, 30, 30])


def read(root, **options):
    return read_dataset(root, LabelOptions(**options))


def annotations(root, **options):
    return list(annotations_of(read(root, **options).samples()))


def objects(root, **options):
    """Returns each image's classes and boxes by its stem, with "ignored" in place of an ignored object's class."""
    return {
        stem_of(sample.path): [
            ("ignored" if item.is_crowd else item.class_name, np.round(item.box, 2).tolist())
            for item in sample.annotations
        ]
        for sample in read(root, **options).samples()
    }


def splits(root):
    return {split: [stem_of(item.path) for item in samples] for split, samples in read(root).splits.items() if samples}


def pixels(annotation):
    return decode(annotation.to_rle(SIZE)).astype(bool)


def filled(x1, y1, x2, y2):
    mask = np.zeros(SIZE, bool)
    mask[y1:y2, x1:x2] = True
    return mask
