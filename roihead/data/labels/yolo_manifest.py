"""The files that describe a YOLO data set: Ultralytics' data.yaml and Darknet's obj.data."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ..._files import read_text
from ...structures.limits import MAX_KEYPOINTS
from ..images.files import IMAGE_SUFFIXES
from .builder import nested_too_deeply
from .class_lists import read_names
from .folder import Folder, paths_below, stem_of
from .split_names import is_plain_split_name, split_named
from .yolo_rows import PoseShape

MANIFEST_SUFFIXES = (".yaml", ".yml", ".data")
_CLASSES_KEY = re.compile(rb"(?m)(^(\xef\xbb\xbf)?|[{,]\s*)['\"]?(names|nc|classes)['\"]?[ \t]*[:=]")
_NAMES_KEY = re.compile(rb"(?m)^\W*names\W*[:=]")
# A key with a path or a list. In the settings of a training run, `train` has a mapping or a truth value.
_SPLIT_KEY = re.compile(rb"(?im)^\W?\W?\W?(train|val|valid)['\"]?[ \t]*[:=]([ \t]*(?!true|false)[^\s{#]|\s*-)")
_USUAL_STEMS = ("data", "dataset", "obj")
_NAME_FILE_SUFFIXES = (".txt", ".names", ".labels", ".list", ".lst")
_MAX_NUMBERED_CLASSES = 100_000
_HEAD_BYTES = 1 << 22


@dataclass
class Manifest:
    """A parsed manifest.

    Attributes:
        names: each class's name by its index. It is empty if the file has none.
        class_count: the number of classes that the file states, or 0.
        entries: the folders, lists and images of each split, as they are written.
        base: the key `path`, which the entries are relative to.
        files: this file, and those that it names and that have been read.
    """

    path: str
    names: dict[int, str] = field(default_factory=dict)
    class_count: int = 0
    entries: dict[str, list[str]] = field(default_factory=dict)
    base: str = ""
    pose: PoseShape | None = None
    keypoint_names: list[str] = field(default_factory=list)
    flip_indices: list[int] = field(default_factory=list)
    files: list[str] = field(default_factory=list)

    @property
    def home(self) -> str:
        """The folder that it speaks for, with a slash at the end."""
        return os.path.join(os.path.dirname(self.path), "")

    def images_of(self, entry: str, folder: Folder) -> list[str]:
        """Returns the images that an entry stands for: none, if it names a folder or a list that does not exist."""
        home = Path(self.home)
        location = _locate(entry, home, self.base)
        if os.path.splitext(entry)[1].lower() in IMAGE_SUFFIXES and not (location and location.is_dir()):
            return [os.path.normpath(location or home / entry)]
        if location is None:
            return []
        path = os.path.normpath(location)
        if location.is_dir():
            return list(paths_below(path, folder.images)) or Folder(Path(path)).images
        self.files.append(path)
        return list(_listed_images(path, home, self.base, folder))


def find_manifests(folder: Folder) -> list[str]:
    """Returns the manifest of each subfolder that has one, outer folders first."""
    by_home = defaultdict(list)
    for path in filter(_is_manifest, folder.files(*MANIFEST_SUFFIXES)):
        by_home[os.path.dirname(path)].append(path)
    manifests = []
    for home in sorted(by_home):
        paths = [path for path in by_home[home] if stem_of(path).lower() == "data"] or by_home[home]
        paths = [path for path in paths if not path.endswith(".data")] or paths
        if len({Path(path).read_bytes() for path in paths}) > 1:
            raise ValueError(f"both {paths[0]} and {paths[1]} describe a data set. Give the one to use")
        manifests.append(paths[0])
    return manifests


def _is_manifest(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    has_splits = bool(_SPLIT_KEY.search(head))
    if stem_of(path).lower() in _USUAL_STEMS:
        return has_splits or bool(_NAMES_KEY.search(head))
    return has_splits and bool(_CLASSES_KEY.search(head))


def read_manifest(path: str) -> Manifest:
    """Parses a data.yaml or an obj.data."""
    text = read_text(path)
    try:
        if path.lower().endswith(".data"):
            pairs = [line.partition("=") for line in text.splitlines()]
            config = {key.strip(): value.strip() for key, _, value in pairs}
            config["nc"] = config.get("classes", "")
            config.pop("eval", None)  # the name of Darknet's metric
            if Path(path).parent.name.lower() == "cfg":  # Darknet's paths start where it runs, above this folder
                config["path"] = ".."
        else:
            config = yaml.load(text, yaml.BaseLoader)  # which reads every value as text, so `no` and `007` stay names
        return _parse(config, path)
    except RecursionError as error:
        raise nested_too_deeply(path) from error
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, LookupError) as error:
        raise ValueError(
            f"{path} is not a data.yaml or an obj.data with `names`, `train` and `val`: {error!r}"
        ) from error


def _parse(config: dict[str, Any], path: str) -> Manifest:
    manifest = Manifest(path, files=[path])
    [manifest.base] = _as_list(config.get("path", "")) or [""]
    for key, value in config.items():
        if key.isalpha() and is_plain_split_name(key):
            manifest.entries.setdefault(split_named(key), []).extend(_as_list(value))

    names = config.get("names", "")
    names_file = _find_names_file(names, manifest) if isinstance(names, str) and names else None
    if isinstance(names, dict):
        manifest.names = {int(index): names[index].strip() for index in sorted(names, key=int)}
    elif names_file:
        manifest.files.append(names_file)
        manifest.names = dict(enumerate(read_names(names_file)))
    elif not (isinstance(names, str) and names.lower().endswith(_NAME_FILE_SUFFIXES)):  # else the file is missing
        manifest.names = dict(enumerate(name.strip() for name in _as_list(names)))
        if not manifest.names:
            [count] = _as_list(config.get("nc", "")) or ["0"]
            manifest.class_count = int(count)
            if not 0 <= manifest.class_count <= _MAX_NUMBERED_CLASSES:
                raise ValueError(f"nc is {count}, but must be at most {_MAX_NUMBERED_CLASSES:,}")

    manifest.keypoint_names = _as_list(next(iter((config.get("kpt_names") or {}).values()), []))
    if config.get("kpt_shape"):
        pose = manifest.pose = PoseShape(int(config["kpt_shape"][0]), int(config["kpt_shape"][1]))
        manifest.flip_indices = [int(index) for index in config.get("flip_idx") or ()]
        if not 1 <= pose.keypoints <= MAX_KEYPOINTS:
            raise ValueError(f"kpt_shape has {pose.keypoints:,} keypoints, but must have 1 to {MAX_KEYPOINTS:,}")
        if pose.numbers not in (2, 3) or sorted(manifest.flip_indices) not in ([], list(range(pose.keypoints))):
            raise ValueError("kpt_shape must be [K, 2] or [K, 3], and flip_idx have each keypoint once")
    return manifest


def _find_names_file(entry: str, manifest: Manifest) -> str | None:
    home = Path(manifest.home)
    location = _locate(entry, home) or _locate(entry, home, manifest.base)
    return os.path.normpath(location) if location and location.is_file() else None


def _as_list(value: Any) -> list[str]:
    """Returns a YAML value as a list of text. BaseLoader leaves YAML's spellings of null as text."""
    if value in ("", "null", "~"):
        return []
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in values):
        raise TypeError("a name or a path is itself a list or a mapping")
    return values


def _locate(entry: str, home: Path, base: str = "") -> Path | None:
    """Finds a path that a manifest names, or returns None.

    Data sets move, and Roboflow writes one `..` too many. So the endings of the path are tried too, below the
    manifest's folder. The longest usable ending is tried first, then the path as written, and then the shorter endings.

    Args:
        entry: the path as the file gives it.
        home: the folder that holds the manifest.
        base: the file's key `path`, which the entries are relative to.
    """
    entry_path = Path(entry.replace("\\", "/"))
    as_written = Path(base.replace("\\", "/"), entry_path)
    endings = [home.joinpath(*as_written.parts[start:]) for start in range(len(as_written.parts))]
    inside = []
    for candidate in endings or [home]:
        if not candidate.is_relative_to(home):
            continue
        relative = candidate.relative_to(home)
        # An ending must keep the folder that names the split, or `val/images` could find another split's `images`.
        if ".." not in relative.parts and _last_split(relative) == _last_split(entry_path):
            inside.append(candidate)
    candidates = [*inside[:1], home / as_written, *inside[1:]]
    return next((candidate for candidate in candidates if os.path.exists(candidate)), None)


def _last_split(path: Path) -> str:
    return next(filter(None, map(split_named, reversed(path.parts))), "")


def _listed_images(list_file: str, home: Path, base: str, folder: Folder) -> Iterator[str]:
    """Yields the path of each image of a list, or the path as it is written if there is no such image."""
    list_folder = os.path.dirname(list_file)
    for name in filter(None, map(str.strip, read_text(list_file).splitlines())):
        path = os.path.join(list_folder, name)
        if not os.path.isfile(path):
            by_name = [image for image in folder.find_images(name, list_file, "") if image.startswith(f"{home}/")]
            path = str(_locate(name, home) or (by_name[0] if len(by_name) == 1 else _locate(name, home, base)) or path)
        yield os.path.normpath(path)
