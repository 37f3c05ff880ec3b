"""COCO's formats: an annotation file and result rows."""

import contextlib
import io
import itertools
import json
import math
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from pycocotools import mask
from pycocotools.coco import COCO

from .. import rotated
from .._files import PathLike, read_text
from ..evaluation.metrics import Scores, match
from ..structures.annotations import KINDS, Object, Size, kinds_of

Row = dict[str, Any]

_BUILT_IN = ("boxes", "labels", "scores", "masks", "keypoints", "keypoints_scores")
# Those of a result, and those by which pycocotools tells what kind of result it has.
_COCO_KEYS = ("image_id", "file_name", "category_id", "category_name", "bbox", "score", "segmentation", "caption")
_WORDS = {"true": 1, **dict.fromkeys(("false", "none", "", "n/a", "unknown"), 0)}


class CocoFile:
    """An annotation file. `images` gives each image's file name by its id, and `categories` are sorted by id.

    The ids of images and categories stay as the file lists them. Where one is referred to, 7 and "7" are the same.
    """

    def __init__(self, path: PathLike) -> None:
        self.path, self.index = path, COCO()
        text = read_text(path)
        try:
            stored = self.index.dataset = {"info": {}, **json.loads(text)}
            annotations = stored["annotations"] = [dict(row) for row in stored.get("annotations") or []]
            self.images = {row["id"]: str(row["file_name"]).replace("\\", "/") for row in stored["images"]}
            named = (row | {"name": str(row["name"]).strip()} for row in stored["categories"])
            categories = list({(row["id"], row["name"]): row for row in named}.values())
            self.categories = sorted(categories, key=lambda row: _order(row["id"]))
            listed = {
                "image": {_key(row["id"]): row["id"] for row in stored["images"]},
                "category": {_key(row["id"]): row["id"] for row in categories},
            }
            for row, side in itertools.product(stored["images"], ("height", "width")):
                if size := _number(row.pop(side, None)):
                    row[side] = round(size)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"{path} is not COCO JSON with images, annotations and categories: {error!r}") from error
        if len(listed["image"]) < len(stored["images"]) or len(listed["category"]) < len(categories):
            raise ValueError(f"{path} gives one id to two images or to two categories")
        has_ids = len({_key(row.get("id")) for row in annotations} - {"None"}) == len(annotations)
        for place, row in enumerate(annotations, start=1):
            name = f"annotation {place if row.get('id') is None else row['id']} of {path}"
            row["id"] = row["id"] if has_ids else place
            for kind, ids in listed.items():
                if _key(wanted := row.get(f"{kind}_id")) not in ids:
                    raise ValueError(f"{name} has an unlisted {kind}, {wanted!r}")
                row[f"{kind}_id"] = ids[_key(wanted)]
            try:
                _complete(row)
            except (ValueError, KeyError, TypeError, OverflowError) as error:
                raise ValueError(f"{name} cannot be read: {error}") from error
        with contextlib.redirect_stdout(io.StringIO()):
            self.index.createIndex()
        self._names = {category["id"]: category["name"] for category in self.categories}

    def by_label(self, num_classes: int | None, background: int, names: Sequence[str] | None = None) -> dict[int, Row]:
        return by_label(self.categories, self.path, num_classes, background, names)

    def identify(self, paths: Iterable[Path]) -> dict[Path, Any]:
        """The id of each listed image among `paths`: that of the file name whose folders match the furthest.

        Case decides only between names that are otherwise the same.
        """
        listed = defaultdict(list)
        for image_id, name in self.images.items():
            listed[_folded(PurePosixPath(name).name)].append((PurePosixPath(name).parts[::-1], image_id))
        candidates: dict[Any, list[tuple[tuple[int, int], Path]]] = defaultdict(list)
        for path in paths:
            own = path.absolute().parts[::-1]
            scores = {
                image_id: (_shared([*map(_folded, parts)], [*map(_folded, own)]), _shared(parts, own))
                for parts, image_id in listed[_folded(path.name)]
            }
            best = [image_id for image_id, score in scores.items() if score == max(scores.values())]
            if len(best) > 1:
                raise ValueError(f"{self.path} does not tell {path} from another image of that name")
            for image_id in best:
                candidates[image_id].append((scores[image_id], path))
        found, moved = {}, []
        for image_id, ranked in candidates.items():
            (score, path), *others = sorted(ranked, reverse=True)
            if others and others[0][0] == score:
                raise ValueError(f"{self.path} does not tell {path} from another image of that name")
            found[path] = image_id
            if score[0] == 1 and PurePosixPath(self.images[image_id]).parent.name:
                moved.append(f"{path} for {self.images[image_id]}")
        if moved:
            warnings.warn(f"{self.path} lists images in another folder. Taking {moved[0]}, and so on", stacklevel=2)
        return found

    def note_size(self, image_id: Any, height: int, width: int) -> None:
        """Scoring masks needs each image's size, which hand-made files often lack."""
        self.index.imgs[image_id].setdefault("height", height)
        self.index.imgs[image_id].setdefault("width", width)

    def size_of(self, image_id: Any) -> Size:
        """0 for a side that the file does not state."""
        return self.index.imgs[image_id].get("height", 0), self.index.imgs[image_id].get("width", 0)

    def objects(self, image_id: Any, size: Size) -> Iterator[Object]:
        for row in self.index.imgToAnns.get(image_id, ()):
            (x, y, width, height, *angle), shape = row["bbox"], row.get("segmentation") or None
            if isinstance(shape, list):
                shape = [outline for outline in shape if len(outline) >= 6] or None
            elif shape and min(size) and not (isinstance(shape, dict) and tuple(shape.get("size", ())) == size):
                raise ValueError(f"the mask of annotation {row['id']} of {self.path} does not have its image's size")
            box, is_crowd, more = (x, y, x + width, y + height), bool(row["iscrowd"]), row.get("attributes")
            rectangle = row["bbox"] if angle else None  # as detectron2 writes oriented boxes
            if isinstance(more, dict) and "occluded" in more:  # CVAT's, which calls each painted mask a crowd
                is_crowd = bool(more.get("is_crowd", is_crowd and not isinstance(shape, dict)))
                if not shape and (clockwise := float(more.get("rotation") or 0)):
                    rectangle = [x + width / 2, y + height / 2, width, height, -clockwise]
            item = Object(
                self._names[row["category_id"]], box, shape, row.get("keypoints") or None, is_crowd, row["area"]
            )
            yield item.with_rectangle(rectangle) if rectangle else item

    def average_precision(self, results: Sequence[Row], image_ids: Iterable[Any]) -> dict[str, float]:
        """For boxes and, where both sides have them, for masks and keypoints."""
        rows = defaultdict(list)
        for row in (row for row in results if row["category_id"] in self._names):
            rows[row["image_id"]].append(row | {"category_name": self._names[row["category_id"]]})
        objects = {i: list(self.objects(i, self.size_of(i))) for i in sorted(image_ids, key=_order)}
        if not any(objects.values()):
            raise ValueError(f"{self.path} has no annotations for these images, so there is no AP")
        given = {"bbox", *(key.replace("segmentation", "segm") for row in results[:1] for key in row)}
        kinds = [kind for kind in kinds_of(itertools.chain(*objects.values())) if kind in given]
        oriented = any(len(row["bbox"]) == 5 for row in results[:1])
        scores = Scores([match(own, rows[i], self.size_of(i), kinds, oriented) for i, own in objects.items()])
        return {KINDS[kind]: value for kind, value in scores.ap().items()}


def by_label(
    categories: Sequence[Row],
    path: PathLike,
    num_classes: int | None,
    background: int,
    names: Sequence[str] | None = None,
) -> dict[int, Row]:
    """The category of each of a model's labels: by name, or else in order, or else where the label is the id."""
    num_classes = num_classes or len(names or ()) or len(categories) + 1
    labels = [label for label in range(num_classes) if label != background]
    own = {label: names[label].casefold() for label in labels} if names else {}
    named = {category["name"].casefold(): category for category in categories}
    by_name = {label: named[name] for label, name in own.items() if name in named}
    strangers = named.keys() - {name.casefold() for name in names or ()}
    if names and len(named) == len(categories) and (not strangers or len(by_name) == len(labels)):
        return by_name
    if len(categories) == len(labels):
        found = dict(zip(labels, categories, strict=True))
    elif background == 0 and all(_key(category["id"]) in range(num_classes) for category in categories):
        found = {int(_key(row["id"])): row for row in categories if _key(row["id"]) != background}
    else:
        raise ValueError(
            f"{path} has {len(categories)} categories, and the model {len(labels)} classes. "
            "Export it with --classes, so that they can be matched by name"
        )
    for label, category in by_name.items():
        if label not in found or found[label]["name"].casefold() != own[label]:
            raise ValueError(
                f"{path} and the model share only some names, and put {category['name']!r} in different "
                "places. Give both the same names"
            )
    return found


def _key(identifier: Any) -> float | str:
    """The same for an id as a number and as text."""
    if type(identifier) is int:
        return identifier
    text = str(identifier).strip()
    return int(whole[1]) if (whole := re.fullmatch(r"(-?[0-9]{1,100})(\.0*)?", text)) else text


def _order(identifier: Any) -> tuple[bool, float | str]:
    return isinstance(_key(identifier), str), _key(identifier)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _number(value: Any) -> float:
    """0 for what tools write where a number is missing."""
    number = value if type(value) in (int, float) else float(_WORDS.get(text := str(value).strip().lower(), text))
    return number if number > 0 else 0


def _flat(numbers: Any) -> list[float]:
    """Also from a list of points."""
    if not isinstance(numbers, list):
        raise TypeError(f"{numbers!r} is not a list")
    return list(map(float, itertools.chain(*numbers) if numbers and isinstance(numbers[0], list) else numbers))


def _complete(row: Row) -> None:
    """Gives an annotation, in place, the numbers that scoring needs. Files often lack them, or have them as text."""
    row["iscrowd"] = int(_number(row.get("iscrowd")) > 0)
    shape, outlined = row.get("segmentation"), None
    if shape and isinstance(shape, list):
        outlines = shape if isinstance(shape[0], list | None) and len(shape[0] or ()) != 2 else [shape]
        shape = row["segmentation"] = [_flat(outline) for outline in outlines if outline]
    if row.get("keypoints"):
        row["keypoints"] = _flat(row["keypoints"])
        points = np.reshape(row["keypoints"], (-1, 3))
        row["num_keypoints"], outlined = int(np.sum(points[:, 2] > 0)), [points[points[:, 2] > 0, :2]]
    box, area = row.get("bbox"), _number(row.get("area"))
    if not (box and area):
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a box can do without
            own_box, own_area = _measure(shape or outlined)
            box, area = box or own_box, area or own_area * bool(shape)
    if not box:
        raise ValueError("it has no bbox, and no segmentation to take one from")
    row["bbox"] = _flat(box)
    if len(row["bbox"]) not in (4, 5) or not math.isfinite(sum(row["bbox"])):
        raise ValueError(f"its bbox is {box}")
    row["area"] = area or max(math.prod(row["bbox"][2:4]), 0)


def _measure(shape: Any) -> tuple[list[float], float]:
    """The box and the area of outlines, or of run lengths."""
    if isinstance(shape, dict):
        encoded = mask.frPyObjects(shape, *shape["size"]) if isinstance(shape["counts"], list) else shape
        return mask.toBbox(encoded).tolist(), float(mask.area(encoded))
    outlines = [np.reshape(outline, (-1, 2)) for outline in shape]
    points = np.concatenate(outlines)
    area = sum(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in map(np.transpose, outlines))
    return [*points.min(0), *np.ptp(points, axis=0)], float(area)


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    return next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))


def result_rows(
    found: Mapping[str, Any], image_id: Any, categories: Mapping[int, Row], as_detectron2: bool = False
) -> list[Row]:
    """One image's detections, with any masks run-length encoded. Those whose label has no category are left out.

    Any other output goes under its own name, with "branch_" before it where COCO has a use for that.
    detectron2 trains on COCO's keypoints plus half a pixel. So it takes that off again, and it writes their scores.
    """
    rows = []
    for index, box in enumerate(found["boxes"].tolist()):
        if category := categories.get(int(found["labels"][index])):
            row = {"image_id": image_id, "category_id": category["id"], "category_name": category["name"]}
            row |= {
                "bbox": box if len(box) == 5 else [*box[:2], box[2] - box[0], box[3] - box[1]],
                "score": float(found["scores"][index]),
            }
            if "masks" in found:
                row["segmentation"] = found["masks"][index]
            if "keypoints" in found:
                points = found["keypoints"][index]
                if as_detectron2:
                    points = np.column_stack([points[:, :2] - 0.5, found["keypoints_scores"][index]])
                row["keypoints"] = points.flatten().tolist()
            for name in (name for name in found if name not in _BUILT_IN):
                value = found[name][index]
                is_taken = name in _COCO_KEYS
                row[f"branch_{name}" if is_taken else name] = value if isinstance(value, dict) else _as_json(value)
            rows.append(row)
    return rows


def outline_of(row: Row) -> Any:
    """[4, 2]: the corners of its box, clockwise."""
    if len(row["bbox"]) == 5:
        return rotated.to_corners(row["bbox"])
    x, y, width, height = row["bbox"]
    return np.array([[x, y], [x + width, y], [x + width, y + height], [x, y + height]])


def _as_json(values: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    values = np.asarray(values)
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()
