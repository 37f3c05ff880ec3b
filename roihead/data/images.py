"""Finds and reads the images that a command is given."""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import UnidentifiedImageError
from tqdm import tqdm

from .._files import printable
from .coco import CocoFile
from .pixels import Pixels, read_pixels, to_bytes

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif"}
SUFFIXES |= {".jp2", ".ppm", ".pgm", ".pnm", ".tga"}


def read_image(path: Path, channels: int = 3) -> NDArray[np.uint8]:
    return to_bytes(read_pixels(path, channels))


def find_images(given: Sequence[Path], exclude: Path | None = None) -> list[Path]:
    """Each file, and the images in each folder and below it, without hidden ones and those below `exclude`."""
    found: dict[str, Path] = {}
    for path in given:
        inside = sorted(_images_below(path, {exclude.resolve()} if exclude else set())) if path.is_dir() else [path]
        if not inside:
            raise FileNotFoundError(f"the folder {path} has no images")
        for file in inside:
            found.setdefault(os.path.abspath(file), file)
    return list(found.values())


def _images_below(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links to folders, but enters each folder once."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    for path in sorted(folder.glob("[!.]*")):
        if path.is_dir():
            yield from _images_below(path, seen)
        elif path.suffix.lower() in SUFFIXES:
            yield path


class ImageSet:
    """Images with their ids: those of `listed`, which then also selects them, or else from 1 in order.

    Iterating shows a progress bar. It names an unreadable file, notes it in `failed`, and goes on.
    """

    def __init__(self, paths: Sequence[Path], listed: CocoFile | None, channels: int) -> None:
        self.ids: dict[Path, Any] = {path: number for number, path in enumerate(paths, start=1)}
        if listed:
            self.ids = listed.identify(paths)
            if not self.ids:
                raise FileNotFoundError(f"none of the {len(paths)} images is listed in {listed.path}")
            if absent := len(listed.images) - len(self.ids):
                warnings.warn(f"{absent} of the images in {listed.path} were not given, and are left out", stacklevel=2)
        self.channels = channels
        self.failed: set[Path] = set()

    def __iter__(self) -> Iterator[tuple[Path, Pixels]]:
        return self.read(path for path in self.ids if path not in self.failed)

    def read(self, paths: Iterable[Path]) -> Iterator[tuple[Path, Pixels]]:
        for path in tqdm(list(paths), unit="image", disable=None, leave=False):
            try:
                pixels = read_pixels(path, self.channels)
            except Exception as error:  # a damaged file can raise nearly anything
                self.skip(path, error)
            else:
                yield path, pixels

    def skip(self, path: Path, error: Exception) -> None:
        self.report(f"skipped {path}", error)
        self.failed.add(path)

    def report(self, what: str, error: Exception) -> None:
        cause = "it is not an image of a kind that Pillow reads" if isinstance(error, UnidentifiedImageError) else error
        tqdm.write(printable(f"roihead: {what}: {getattr(cause, 'strerror', None) or cause}"), file=sys.stderr)
