"""Digests of a run's data, by which `--resume` notices that it has changed. They do not change when it moves."""

import hashlib
import os
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from ..structures.dataset import Dataset
from ..structures.training_record import digest_file

_MAX_WHOLLY_HASHED_BYTES = 32 << 20  # `digest_file` reads only parts of a larger file
_CHUNK_BYTES = 1 << 20


def digest_images(dataset: Dataset) -> dict[str, bytes]:
    """Returns the digest of each training and validation image's file, by its path."""
    train, val, _ = dataset.training_split()
    paths = dict.fromkeys(sample.path for sample in train + val)
    progress = tqdm(paths, "reading the images", unit="image", disable=None, leave=False, delay=1)
    return {path: digest_file(path) for path in progress}


def digest_contents(dataset: Dataset, file_digests: Mapping[str, bytes]) -> dict[str, str]:
    """Returns a digest of each thing that a run learns from and that `Dataset.digest` leaves out.

    The keys name those things in messages, and runs store them.
    """
    train, val, _ = dataset.training_split()
    samples = train + val
    annotations = [annotation for sample in samples for annotation in sample.annotations]
    return {
        "classes": _digest(ascii(name).encode() for name in dataset.class_names()),
        "splits": _digest([b"%d" % len(train)]),
        "masks": _digest(_mask_bytes(annotation.segmentation) for annotation in annotations),
        "oriented boxes": _digest(_number_bytes(annotation.oriented_box) for annotation in annotations),
        "pairs of keypoints": _digest([_number_bytes(dataset.keypoint_flip_indices())]),
        "fields": _digest(ascii(sorted((item.attributes or {}).items())).encode() for item in annotations),
        "images": _digest(file_digests[sample.path] + _checksum_if_large(sample.path) for sample in samples),
    }


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(b"%d:" % len(part) + part)
    return digest.hexdigest()


def _number_bytes(numbers: Any) -> bytes:
    return np.asarray(numbers or [], "<f8").tobytes()


def _mask_bytes(segmentation: Any) -> bytes:
    if not isinstance(segmentation, dict):
        return b";".join(_number_bytes(polygon) for polygon in segmentation or ())
    counts = segmentation["counts"]
    return _number_bytes(counts) if isinstance(counts, list) else os.fsencode(counts)


def _checksum_if_large(path: str) -> bytes:
    if os.path.getsize(path) <= _MAX_WHOLLY_HASHED_BYTES:
        return b""
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum.to_bytes(4, "little")
