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
from ..structures.bands import Bands
from .coco import CocoFile
from .pixels import read_pixels, to_bytes
from .rasters import open_image

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif"}
SUFFIXES |= {".jp2", ".ppm", ".pgm", ".pnm", ".tga", ".btf", ".tf8", ".svs", ".ndpi"}


def read_image(path: Path, channels: int = 3) -> NDArray[np.uint8]:
    return to_bytes(read_pixels(path, channels))


def find_images(given: Sequence[Path], exclude: Sequence[Path] = ()) -> list[Path]:
    """Each file, and the images in each folder and below it, without hidden ones and those below `exclude`."""
    found: dict[str, Path] = {}
    for path in given:
        inside = sorted(_images_below(path, {folder.resolve() for folder in exclude})) if path.is_dir() else [path]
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

    Iterating gives each one's pixels or, if they are to be tiled, perhaps a `Raster`. It shows a progress bar.
    It names an unreadable file, notes it in `failed`, and goes on.
    """

    def __init__(
        self, paths: Sequence[Path], listed: CocoFile | None, bands: Bands | int, is_tiled: bool = False
    ) -> None:
        self.ids: dict[Path, Any] = {path: number for number, path in enumerate(paths, start=1)}
        if listed:
            self.ids = listed.identify(paths)
            if not self.ids:
                raise FileNotFoundError(f"none of the {len(paths)} images is listed in {listed.path}")
            if absent := len(listed.images) - len(self.ids):
                warnings.warn(f"{absent} of the images in {listed.path} were not given, and are left out", stacklevel=2)
        self.bands, self.is_tiled = bands if isinstance(bands, Bands) else Bands(bands), is_tiled
        self.failed: set[Path] = set()

    def __iter__(self) -> Iterator[tuple[Path, Any]]:
        return self.read(path for path in self.ids if path not in self.failed)

    def read(self, paths: Iterable[Path]) -> Iterator[tuple[Path, Any]]:
        for path in tqdm(list(paths), unit="image", disable=None, leave=False):
            try:
                pixels = open_image(path, self.bands) if self.is_tiled else read_pixels(path, self.bands)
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
