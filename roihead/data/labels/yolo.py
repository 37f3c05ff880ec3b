"""YOLO: a text file for each image, with boxes, polygons or poses, and a data.yaml or a list of classes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ..._files import read_text
from ...structures.annotations import Object, Size, outlined
from .folder import CLASS_LISTS, Folder, split_named
from .labels import UNUSED, Labels, numbers

_KEYS = ("train", "val", "valid", "validation", "test")
_HAS_OBJECTS = re.compile('<object>|"points"')  # in VOC's and LabelMe's files
_SLACK = 0.5  # of the image. A coordinate further out than this is no share of it


def read(folder: Folder, labels: Labels) -> bool:
    configs = [path for path in folder.files(".yaml", ".yml") if re.search(r"(?m)^\W*names\W*:", read_text(path))]
    configs = [path for path in configs if os.path.basename(path).lower().startswith("data.")] or configs
    if len(configs) > 1:
        raise ValueError(f"both {configs[0]} and {configs[1]} describe a data set. Give the one to use")
    if configs:
        read_config(configs[0], labels, folder)
        return True
    keys = set(map(folder.key, folder.files(".txt")))
    homes = {os.path.dirname(path) for path in folder.images if folder.key(path) in keys}
    if not homes:
        return False
    if not (names := folder.class_list()):
        raise ValueError(f"{folder.root} has YOLO labels, but no data.yaml or classes.txt to name their classes")
    labels.categories = dict(enumerate(names, start=1))
    images = defaultdict(list)
    for path in folder.images:
        if os.path.dirname(path) in homes:
            images[folder.split_of(path)].append(path)
        else:
            labels.leave_out(UNUSED, "no image in its folder has labels", path)
    _read_images(images, folder, labels, None)
    return True


def read_config(path: str, labels: Labels, folder: Folder | None = None) -> None:
    try:
        config = yaml.load(read_text(path), yaml.BaseLoader)  # which leaves a class called `no` or `007` as text
        names = config["names"] if isinstance(config["names"], dict) else dict(enumerate(_list(config["names"])))
        labels.categories = {int(index) + 1: names[index].strip() for index in sorted(names, key=int)}
        pose = (int(config["kpt_shape"][0]), int(config["kpt_shape"][1])) if config.get("kpt_shape") else None
        labels.flipped = list(map(int, config.get("flip_idx") or ())) if pose else []
        labels.keypoint_names = next(iter((config.get("kpt_names") or {}).values()), [])
        if pose and (pose[1] not in (2, 3) or sorted(labels.flipped) not in ([], list(range(pose[0])))):
            raise ValueError("kpt_shape must be [K, 2] or [K, 3], and flip_idx have each keypoint once")
        entries = {split_named(key): _list(config[key]) for key in config if key.lower() in _KEYS}
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, LookupError) as error:
        raise ValueError(f"{path} is not a data.yaml with `names`, `train` and `val`: {error!r}") from error
    home, images = Path(path).parent, dict[str, list[str]]()
    for split, listed in entries.items():
        for entry in listed:
            place = _find(entry, home, str(config.get("path", "")))
            if place is None:
                labels.leave_out(split, f"{path} names a folder or a list that does not exist", entry)
            images.setdefault(split, []).extend(_images_in(place, home) if place else ())
    _read_images(
        {split: paths for split, paths in images.items() if paths or split == "train"},
        folder or Folder(home),
        labels,
        pose,
    )


def _list(value: Any) -> list[str]:
    return value if isinstance(value, list) else [value] * (value not in ("", "null", "~"))


def _find(entry: str, home: Path, base: str = "") -> Path | None:
    """Data sets move, and Roboflow writes one `..` too many. So this also tries the path's endings beside the file."""
    written = Path(base.replace("\\", "/"), entry.replace("\\", "/"))
    endings = [home.joinpath(*written.parts[start:]) for start in range(len(written.parts))] or [home]
    inside = [place for place in endings if ".." not in place.parts[len(home.parts) :] and place.is_relative_to(home)]
    # An ending must keep the folder that names the split, or `val/images` could find the `images` of another.
    inside = [place for place in inside if split_named(str(place.relative_to(home))) == split_named(entry)]
    return next((place for place in (*inside[:1], home / written, *inside[1:]) if place.exists()), None)


def _images_in(place: Path, home: Path) -> Iterator[str]:
    if place.is_dir():
        yield from Folder(place).images
        return
    for line in filter(None, map(str.strip, read_text(place).splitlines())):
        beside = os.path.join(place.parent, line)
        yield os.path.normpath(beside if os.path.isfile(beside) else _find(line, home) or beside)


def _read_images(images: dict[str, list[str]], folder: Folder, labels: Labels, pose: tuple[int, int] | None) -> None:
    """An image without a file is background. A file without an image is reported."""
    texts, others = (
        {folder.key(x): x for x in folder.files(".txt")},
        {folder.key(x): x for x in folder.files(".xml", ".json")},
    )
    homes = {}  # the split of each folder of label files
    for split, paths in images.items():
        for path in paths:
            file = _label_file(path)
            if not os.path.isfile(file):
                key = folder.key(path) if path.startswith(folder.root) else ()
                if not (file := texts.get(key, "")) and key in others and _HAS_OBJECTS.search(read_text(others[key])):
                    raise ValueError(f"{others[key]} is in another format than the YOLO labels. Save all in one")
            homes[os.path.dirname(file)] = split
            if (example := labels.add(path, path, split)) and file:
                for number, line in enumerate(read_text(file).splitlines(), start=1):
                    try:
                        if words := line.partition("#")[0].split():
                            example.objects.append(_object(words, example.size, labels.categories, pose))
                    except ValueError as error:
                        raise ValueError(f"line {number} of {file} cannot be read: {error}") from error
    for file in sorted(texts[key] for key in texts.keys() - set(map(folder.key, folder.images))):
        name, home = os.path.basename(file).lower(), os.path.dirname(file)
        is_other = name in CLASS_LISTS or name[:-4] in _KEYS or name.startswith("readme")
        is_other |= home.endswith("_original") and home not in homes  # what Ultralytics converted from DOTA
        if not is_other and (home in homes or "/labels/" in file[len(folder.root) - 1 :].lower()):
            labels.leave_out(homes.get(home, folder.split_of(file)), "the image is missing", f"that of {file}")


def _label_file(image: str) -> str:
    """In `labels` in place of the last `images`, or else beside the image."""
    beside = f"{os.path.splitext(image)[0]}.txt"
    before, found, after = f"/{beside}".rpartition("/images/")
    return f"{before}/labels/{after}"[1:] if found and not os.path.isfile(beside) else beside


def _object(words: list[str], size: Size, categories: dict[int, str], pose: tuple[int, int] | None) -> Object:
    (label, *values), (height, width) = numbers(words), size
    if label + 1 not in categories:
        raise ValueError(f"its class is {words[0]}, but the names run from 0 to {max(categories, default=1) - 1}")
    name, points = categories[int(label) + 1], None
    if pose and len(values) != 4:
        if len(values) != 4 + pose[0] * pose[1]:
            raise ValueError(f"it has {len(words)} numbers, but kpt_shape needs {5 + pose[0] * pose[1]}")
        rows = [values[start : start + pose[1]] for start in range(4, len(values), pose[1])]
        # Without a third number, a point at 0, 0 or below is not labelled.
        points = [n for x, y, *seen in rows for n in (x * width, y * height, *(seen or [2.0 * (x > 0 or y > 0)]))]
        values = values[:4]
    elif len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"it has {len(words)} numbers, but a box has 5 and a polygon an odd count. Poses need kpt_shape"
        )
    if min(values) < -_SLACK or max(values) > 1 + _SLACK:
        raise ValueError("its coordinates must be shares of the image, from 0 to 1. Poses need kpt_shape")
    if len(values) > 4:
        return outlined(name, [[value * size[1 - index % 2] for index, value in enumerate(values)]])
    x, y, across, down = values
    box = (x - across / 2) * width, (y - down / 2) * height, (x + across / 2) * width, (y + down / 2) * height
    return Object(name, box, keypoints=points)
