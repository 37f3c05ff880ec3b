"""Finds the image files that a command is given."""

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..._output_folder import OwnOutputs

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".jp2", ".png", ".bmp", ".gif", ".webp", ".avif", ".heic", ".heif"),
    *(".tif", ".tiff", ".btf", ".tf8", ".svs", ".ndpi"),
    *(".ppm", ".pgm", ".pnm", ".tga"),
}


def find_images(paths: Sequence[Path]) -> list[Path]:
    """Returns the image files that `paths` name, each file once, and without those that roihead's commands wrote.

    A file may have any suffix. A folder is searched at any depth for files with an image's suffix, and hidden files and
    folders are passed over.
    """
    own_outputs = OwnOutputs(given=paths)
    named_outputs = []
    images: dict[str, Path] = {}  # by absolute path, so that a file that is named twice is returned once
    for path in paths:
        files = sorted(_walk_images(path, set())) if path.is_dir() else [path]
        if not files:
            raise FileNotFoundError(f"the folder {path} has no images")
        files = [file for file in files if file not in own_outputs]
        if not files:
            named_outputs.append(path)
        for file in files:
            images.setdefault(os.path.abspath(file), file)
    if named_outputs:
        others = f" and {len(named_outputs) - 1:,} more" if len(named_outputs) > 1 else ""
        message = f"left out {named_outputs[0]}{others}, since roihead's own results are never its input"
        if not images:
            raise FileNotFoundError(f"there are no images: {message}")
        warnings.warn(message, stacklevel=2)
    return list(images.values())


def _walk_images(folder: Path, folders_to_skip: set[Path]) -> Iterator[Path]:
    """Yields the images below a folder, and follows links to folders.

    Each folder that is entered is added to `folders_to_skip`, so that a cycle of links cannot make the search endless.
    """
    if folder.resolve() in folders_to_skip:
        return
    folders_to_skip.add(folder.resolve())
    for path in sorted(folder.glob("[!.]*")):
        if path.is_dir():
            yield from _walk_images(path, folders_to_skip)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            yield path
