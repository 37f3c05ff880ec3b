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
    """Returns each file, and the images at any depth in each folder, without hidden ones and those below `exclude`."""
    images: dict[str, Path] = {}  # by absolute path, so that each comes once
    for path in paths:
        files = [path]
        if path.is_dir():
            files = sorted(_walk_images(path, visited={folder.resolve() for folder in exclude}))
        if not files:
            raise FileNotFoundError(f"the folder {path} has no images")
        for file in files:
            images.setdefault(os.path.abspath(file), file)
    return list(images.values())


def _walk_images(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Follows links to folders, but enters each folder once."""
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    for path in sorted(folder.glob("[!.]*")):
        if path.is_dir():
            yield from _walk_images(path, visited)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            yield path
