"""COCO's formats: an annotation file, result rows, and their AP by pycocotools."""

import contextlib
import copy
import io
import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from .._files import PathLike, read_text

Row = dict[str, Any]


class CocoFile:
    """An annotation file. `images` gives each image's file name by its id, and `categories` are sorted by id."""

    def __init__(self, path: PathLike) -> None:
        self.path, self.index = path, COCO()
        text = read_text(path)
        try:
            stored = self.index.dataset = {"info": {}, "annotations": [], **json.loads(text)}
            for annotation in stored["annotations"]:  # which hand-made files often lack, and scoring needs
                _, _, width, height = annotation["bbox"] = [float(number) for number in annotation["bbox"]]
                annotation.setdefault("iscrowd", 0)
                annotation.setdefault("area", width * height)
            with contextlib.redirect_stdout(io.StringIO()):
                self.index.createIndex()
            self.images = {row["id"]: str(row["file_name"]).replace("\\", "/") for row in stored["images"]}
            categories = (row | {"name": str(row["name"]).strip()} for row in stored["categories"])
            self.categories = sorted(categories, key=lambda category: category["id"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not COCO JSON with images, annotations and categories: {error!r}") from error
        if len(self.index.anns) < len(stored["annotations"]) or len(self.images) < len(stored["images"]):
            raise ValueError(f"{path} gives one id to two images or to two annotations")
        for annotation in stored["annotations"]:
            for kind, known in (("category", self.index.cats), ("image", self.images)):
                if (wanted := annotation[f"{kind}_id"]) not in known:
                    raise ValueError(f"annotation {annotation['id']} of {path} has an unlisted {kind}, {wanted!r}")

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
        elif background == 0 and all(category["id"] in range(num_classes) for category in self.categories):
            found = {category["id"]: category for category in self.categories if category["id"] != background}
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
        """The id of each listed image among `paths`: that of the file name whose folders match the furthest."""
        listed = defaultdict(list)
        for image_id, name in self.images.items():
            listed[PurePosixPath(name).name].append((PurePosixPath(name).parts[::-1], image_id))
        candidates: dict[Any, list[tuple[int, Path]]] = defaultdict(list)
        for path in paths:
            own = path.absolute().parts[::-1]
            scores = {image_id: _shared(parts, own) for parts, image_id in listed[path.name]}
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
            if score == 1 and PurePosixPath(self.images[image_id]).parent.name:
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
        annotations, image_ids = list(self.index.anns.values()), list(image_ids)
        if not any(self.index.imgToAnns.get(image_id) for image_id in image_ids):
            raise ValueError(f"{self.path} has no annotations for these images, so there is no AP")
        if not results:
            return {"box": 0.0}
        kinds = {"box": ("bbox", "bbox")}
        if "segmentation" in results[0] and all(row.get("segmentation") for row in annotations):
            kinds["mask"] = "segm", "segmentation"
        if all(len(row.get("keypoints", ())) == 17 * 3 for row in (results[0], *annotations)):
            kinds["keypoint"] = "keypoints", "keypoints"  # the only kind whose tolerances COCO defines
        scores = {}
        for name, (kind, key) in kinds.items():
            rows = [{field: row[field] for field in ("image_id", "category_id", "score", key)} for row in results]
            with contextlib.redirect_stdout(io.StringIO()):
                evaluation = COCOeval(self.index, self.index.loadRes(copy.deepcopy(rows)), kind)
                evaluation.params.imgIds = image_ids
                evaluation.evaluate()
                evaluation.accumulate()
                evaluation.summarize()
            scores[name] = float(evaluation.stats[0])
        return scores


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    return next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))


def result_rows(found: Mapping[str, Any], image_id: Any, categories: Mapping[int, Row]) -> list[Row]:
    """One image's detections, with any masks run-length encoded. Those whose label has no category are left out."""
    rows = []
    for index, (x1, y1, x2, y2) in enumerate(found["boxes"].tolist()):
        if category := categories.get(int(found["labels"][index])):
            row = {"image_id": image_id, "category_id": category["id"], "category_name": category["name"]}
            row |= {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": float(found["scores"][index])}
            if "masks" in found:
                row["segmentation"] = found["masks"][index]
            if "keypoints" in found:
                row["keypoints"] = found["keypoints"][index].flatten().tolist()
            rows.append(row)
    return rows
