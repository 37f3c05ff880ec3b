"""A data set as its reader fills it, with everything that was left out."""

import hashlib
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ...structures.annotations import Example, Object, Size, kinds_of
from ..pixels import read_size
from .folder import Folder, stem_of

HELD_OUT = 0.2
UNUSED = "unused"  # in place of a split, for the files that belong to none
_MAX_NAMED = 5


class Labels:
    """Splits are "train", "val" and "test", or "" where the files name none.

    Attributes:
        categories: each class's name by its id, as far as the files declare them, and in their order.
        keypoint_names: where the files have them.
        flipped: for each keypoint, the one that takes its place in a mirror image, where the files say so.
    """

    def __init__(self) -> None:
        self.format = ""
        self.splits: dict[str, list[Example]] = {}
        self.categories: dict[Any, str] = {}
        self.keypoint_names: list[str] = []
        self.flipped: list[int] = []
        self.left_out: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # by split and reason
        self._tried: set[tuple[str, str]] = set()

    def leave_out(self, split: str, reason: str, name: str) -> None:
        self.left_out[split][reason].append(name)

    def add(self, path: str | None, name: str, split: str, stated: Size = (0, 0)) -> Example | None:
        """An image to append objects to, or None if it must be left out. `stated` is the labels' size for it, or 0."""
        self.splits.setdefault(split, [])
        if path is None or not os.path.isfile(path):
            problem = "the image is missing", name
        elif (split, path) in self._tried:
            problem = "the image has been labelled already", name
        else:
            self._tried.add((split, path))
            try:
                size, is_turned = read_size(path)
            except Exception as error:  # a damaged file can raise nearly anything
                problem = "the image cannot be read", f"{path} ({error})"
            else:
                if min(stated) <= 0 or stated == size:
                    self.splits[split].append(example := Example(path, size, []))
                    return example
                reason = "the labels state another size than the image has"
                if is_turned and stated == size[::-1]:
                    reason = "EXIF turns the image, but the labels are for it unturned (remove its EXIF orientation)"
                problem = reason, f"{path} (is {size[1]}x{size[0]}, labelled as {stated[1]}x{stated[0]})"
        self.leave_out(split, *problem)
        return None

    def finish_files(self, folder: Folder) -> None:
        """For formats with a file for each image. One without may await its labels, so it is no background."""
        self.categories = dict(enumerate(folder.class_list(), start=1))
        labelled = {path for _, path in self._tried}
        homes = set(map(os.path.dirname, labelled))
        for path in folder.images:
            if path not in labelled and os.path.dirname(path) in homes:
                self.leave_out(UNUSED, "the image has no labels", path)

    def objects(self) -> Iterator[Object]:
        return (item for examples in self.splits.values() for example in examples for item in example.objects)

    def class_names(self) -> list[str]:
        """Those that have objects: the declared ones in their order, and then the others by name."""
        used = {item.name for item in self.objects() if not item.is_crowd}
        return [name for name in dict.fromkeys([*self.categories.values(), *sorted(used)]) if name in used]

    def mirrored_keypoints(self) -> list[int] | None:
        """`flipped`, or else by "left" and "right" in their names. None if neither tells."""
        other = {"left": "right", "right": "left", "l": "r", "r": "l"}
        words = [re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]", name) for name in self.keypoint_names]
        own = [[word.lower() for word in name] for name in words]
        twins = [[other.get(word, word) for word in name] for name in own]
        by_name = [own.index(twin) for twin in twins] if twins != own and all(x in own for x in twins) else None
        return self.flipped or by_name

    def for_training(self) -> tuple[list[Example], list[Example], bool]:
        """The images to train and to validate on, and whether this had to split them itself."""
        pool = self.splits.get("train", []) + self.splits.get("", [])
        if "val" in self.splits and ("train" in self.splits or "" in self.splits):
            return pool, self.splits["val"], False
        pool = pool or self.splits.get("val") or self.splits.get("test", [])
        # By a hash of each name, so that the split is the same in every format, place and order.
        ranked = sorted(pool, key=lambda example: hashlib.sha256(os.fsencode(stem_of(example.path))).digest())
        with_objects = [example for example in ranked if example.objects]
        groups = with_objects, [example for example in ranked if not example.objects]
        held = {example.path for group in groups for example in group[: round(HELD_OUT * len(group))]}
        held |= {example.path for example in with_objects[:1] if len(with_objects) > 1}
        return [x for x in pool if x.path not in held], [x for x in pool if x.path in held], True

    def digest(self) -> str:
        """Of what a run trains on. It does not change when the data moves."""
        digest = hashlib.sha256()
        for path, size, objects in (example for examples in self.for_training()[:2] for example in examples):
            own = [(item.name, item.box, item.keypoints, item.is_crowd, item.shape is None) for item in objects]
            digest.update(ascii((os.path.basename(path), size, own)).encode())
        return digest.hexdigest()

    def problems(self, splits: Sequence[str] | None = None) -> list[str]:
        """A line for each reason why files were left out."""
        merged = defaultdict[str, list[str]](list)
        for split in self.left_out if splits is None else splits:
            for reason, names in self.left_out[split].items():
                merged[reason] += names
        return [f"Left out {len(names):,}, since {reason}: {some(names)}" for reason, names in merged.items()]

    def describe(self, parts: dict[str, list[Example]]) -> list[str]:
        """What training gets."""
        kinds, names = kinds_of(self.objects()), self.class_names()
        words = {"bbox": "boxes", "segm": "masks", "keypoints": "keypoints"}
        lines = [f"Read {self.format} labels with {' and '.join(words[kind] for kind in kinds)}"]
        odd = defaultdict(list)
        for part, examples in parts.items():
            counts = Counter(x.name for example in examples for x in example.objects if x.has_size and not x.is_crowd)
            empty = sum(not example.objects for example in examples)
            lines.append(f"  {part}: {len(examples):,} images" + f", {empty:,} of them background" * bool(empty))
            lines.append("    " + ", ".join(f"{name} {counts[name]:,}" for name in names))
            for example in examples:
                for item in example.objects:
                    if reason := why_unused(item, example.size, "segm" in kinds):
                        odd[reason].append(example.path)
        if unused := [name for name in self.categories.values() if name not in names]:
            lines.append(f"No classes, since they have no objects: {some(unused)}")
        lines += [f"Not trained on: {len(paths):,} {why}, in {some(paths)}" for why, paths in odd.items()]
        return lines + self.problems()


def why_unused(item: Object, size: Size, needs_mask: bool) -> str | None:
    x1, y1, x2, y2 = item.box
    if item.is_crowd:
        return "crowds or difficult objects, whose regions are ignored"
    if x2 <= x1 or y2 <= y1:
        return "boxes of no size"
    if x2 <= 0 or y2 <= 0 or x1 >= size[1] or y1 >= size[0]:
        return "boxes outside their image"
    return "objects with no mask, whose regions are ignored" if needs_mask and item.shape is None else None


def numbers(values: Sequence[Any]) -> list[float]:
    result = list(map(float, values))
    if not math.isfinite(sum(result)):
        raise ValueError(f"{some(list(map(str, values)))} are not all finite")
    return result


def some(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:_MAX_NAMED]) + f" and {len(names) - _MAX_NAMED:,} more" * (len(names) > _MAX_NAMED)
