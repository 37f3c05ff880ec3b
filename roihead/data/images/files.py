"""Finds the image files that a command is given."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".jp2", ".png", ".bmp", ".gif", ".webp", ".avif", ".heic", ".heif"),
    *(".tif", ".tiff", ".btf", ".tf8", ".svs", ".ndpi"),
    *(".ppm", ".pgm", ".pnm", ".tga"),
}


def find_images(paths: Sequence[Path], exclude: Sequence[Path] = ()) -> list[Path]:
    """Returns the image files that `paths` name, each file once.

    Args:
        paths: files and folders. A file is returned without any check. A folder is searched at any depth for files with
            an image's suffix, and hidden files and folders are passed over.
        exclude: folders that the search does not enter, such as the command's output folder.
    """
    images: dict[str, Path] = {}  # by absolute path, so that a file that is named twice is returned once
    for path in paths:
        files = [path]
        if path.is_dir():
            folders_to_skip = {folder.resolve() for folder in exclude}
            files = sorted(_walk_images(path, folders_to_skip))
        if not files:
            raise FileNotFoundError(f"the folder {path} has no images")
        for file in files:
            images.setdefault(os.path.abspath(file), file)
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
