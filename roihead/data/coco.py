"""COCO's formats: an annotation file, result rows, and their AP by pycocotools."""

import contextlib
import copy
import io
import itertools
import json
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from .._files import PathLike, read_text

Row = dict[str, Any]

_BUILT_IN = ("boxes", "labels", "scores", "masks", "keypoints", "keypoints_scores")
# Those of a result, and those by which pycocotools tells what kind of result it has.
_COCO_KEYS = ("image_id", "file_name", "category_id", "category_name", "bbox", "score", "segmentation", "caption")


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
        _index(self.index)

    def by_label(self, num_classes: int | None, background: int, names: Sequence[str] | None = None) -> dict[int, Row]:
        """The category of each of a model's labels: by name, or else in order, or else where the label is the id."""
        num_classes = num_classes or len(names or ()) or len(self.categories) + 1
        labels = [label for label in range(num_classes) if label != background]
        own = {label: names[label].casefold() for label in labels} if names else {}
        named = {category["name"].casefold(): category for category in self.categories}
        by_name = {label: named[name] for label, name in own.items() if name in named}
        strangers = named.keys() - {name.casefold() for name in names or ()}
        if names and len(named) == len(self.categories) and (not strangers or len(by_name) == len(labels)):
            return by_name
        if len(self.categories) == len(labels):
            found = dict(zip(labels, self.categories, strict=True))
        elif background == 0 and all(_key(category["id"]) in range(num_classes) for category in self.categories):
            found = {int(_key(row["id"])): row for row in self.categories if _key(row["id"]) != background}
        else:
            raise ValueError(
                f"{self.path} has {len(self.categories)} categories, and the model {len(labels)} classes. "
                "Export it with --classes, so that they can be matched by name"
            )
        for label, category in by_name.items():
            if label not in found or found[label]["name"].casefold() != own[label]:
                raise ValueError(
                    f"{self.path} and the model share only some names, and put {category['name']!r} in different "
                    "places. Give both the same names"
                )
        return found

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

    def average_precision(self, results: Sequence[Row], image_ids: Iterable[Any]) -> dict[str, float]:
        """For boxes and, where both sides have them, for masks and for COCO's 17 keypoints."""
        annotations, image_ids = self.index.dataset["annotations"], list(image_ids)
        if not any(self.index.imgToAnns.get(image_id) for image_id in image_ids):
            raise ValueError(f"{self.path} has no annotations for these images, so there is no AP")
        if not (results := [row for row in results if row["category_id"] in self.index.cats]):
            return {"box": 0.0}
        kinds = {"box": ("bbox", "bbox")}
        if "segmentation" in results[0] and all(row.get("segmentation") for row in annotations):
            kinds["mask"] = "segm", "segmentation"
        if all(len(row.get("keypoints", ())) == 17 * 3 for row in (results[0], *annotations)):
            kinds["keypoint"] = "keypoints", "keypoints"  # the only kind whose tolerances COCO defines
        # pycocotools needs ids that are numbers, and takes a match with the annotation 0 for none.
        numbers = {image_id: number for number, image_id in enumerate(sorted(self.images, key=_order))}
        labels = {category["id"]: number for number, category in enumerate(self.categories)}

        def numbered(row: Row) -> Row:
            return row | {"image_id": numbers[row["image_id"]], "category_id": labels[row["category_id"]]}

        truth, scores = COCO(), {}
        truth.dataset = {
            "info": {},
            "images": [self.index.imgs[image_id] | {"id": number} for image_id, number in numbers.items()],
            "categories": [{"id": number} for number in labels.values()],
            "annotations": [numbered(row) | {"id": number} for number, row in enumerate(annotations, start=1)],
        }
        _index(truth)
        for name, (kind, key) in kinds.items():
            fields = "image_id", "category_id", "score", key
            rows = [numbered({field: row[field] for field in fields}) for row in results]
            with contextlib.redirect_stdout(io.StringIO()):
                evaluation = COCOeval(truth, truth.loadRes(copy.deepcopy(rows)), kind)
                evaluation.params.imgIds = [numbers[image_id] for image_id in image_ids]
                evaluation.evaluate()
                evaluation.accumulate()
                evaluation.summarize()
            scores[name] = float(evaluation.stats[0])
        return scores


def _index(coco: COCO) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()


def _key(identifier: Any) -> float | str:
    """The same for an id as a number and as text."""
    text = str(identifier).strip()
    return int(match[1]) if (match := re.fullmatch(r"(-?[0-9]{1,100})(\.0*)?", text)) else text


def _order(identifier: Any) -> tuple[bool, float | str]:
    return isinstance(_key(identifier), str), _key(identifier)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _number(value: Any) -> float:
    """0 for what tools write where a number is missing."""
    text = str(value).strip().lower()
    number = float({"true": 1, **dict.fromkeys(("false", "none", "", "n/a", "unknown"), 0)}.get(text, text))
    return number if number > 0 else 0


def _flat(numbers: Any) -> list[float]:
    """Also from a list of points."""
    flat: list[float] = np.array(numbers, float).ravel().tolist()
    return flat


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
    _, _, width, height = row["bbox"] = _flat(box)
    if not np.isfinite(row["bbox"]).all():
        raise ValueError(f"its bbox is {box}")
    row["area"] = area or max(width * height, 0)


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
    for index, (x1, y1, x2, y2) in enumerate(found["boxes"].tolist()):
        if category := categories.get(int(found["labels"][index])):
            row = {"image_id": image_id, "category_id": category["id"], "category_name": category["name"]}
            row |= {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": float(found["scores"][index])}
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


def _as_json(values: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    values = np.asarray(values)
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()
