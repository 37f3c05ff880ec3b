"""Reads a COCO-format folder, and scores a detector on it. The folder holds images/, train.json and val.json."""

import contextlib
import io
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor
from torchvision.transforms.functional import to_tensor

Target = dict[str, Tensor]


class CocoFolder:
    """One split. Labels number the categories from 1 in the order of their ids, and 0 is the background.

    Args:
        categories: by default the split's own. Give val those of train, so that the labels agree.
    """

    def __init__(self, folder: Path, split: str, categories: list[dict[str, Any]] | None = None) -> None:
        self.folder, path = folder, folder / f"{split}.json"
        self.coco = COCO()
        try:
            self.coco.dataset = {"info": {}, **json.loads(path.read_bytes())}
            for annotation in self.coco.dataset["annotations"]:  # which hand-made files often lack, and scoring needs
                annotation["bbox"] = [float(number) for number in annotation["bbox"]]
                annotation.setdefault("iscrowd", 0)
                annotation.setdefault("area", annotation["bbox"][2] * annotation["bbox"][3])
            with contextlib.redirect_stdout(io.StringIO()):
                self.coco.createIndex()
            self.categories = categories or sorted(self.coco.dataset["categories"], key=lambda category: category["id"])
            self.class_names = ["background", *(category["name"] for category in self.categories)]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not COCO JSON with images, annotations and categories: {error!r}") from error
        self.ids = list(self.coco.imgs)
        self._labels = {category["id"]: label for label, category in enumerate(self.categories, start=1)}
        if not self.ids:
            raise ValueError(f"{path} lists no images")
        for annotation in self.coco.anns.values():
            if annotation["category_id"] not in self._labels:
                raise ValueError(
                    f"annotation {annotation['id']} of {path} has an unlisted category, {annotation['category_id']!r}"
                )
        for index in range(len(self)):
            if not self._path(index).is_file():
                raise FileNotFoundError(f"{path} lists {self._path(index)}, which does not exist")

    def __len__(self) -> int:
        return len(self.ids)

    def _path(self, index: int) -> Path:
        return self.folder / "images" / str(self.coco.imgs[self.ids[index]]["file_name"]).replace("\\", "/")

    def image(self, index: int) -> Tensor:
        with Image.open(self._path(index)) as image:
            pixels: Tensor = to_tensor(image.convert("RGB"))
        return pixels

    def target(self, index: int, masks: bool = False, keypoints: bool = False) -> Target:
        """The image's objects, without crowds and boxes of no size."""
        objects = [a for a in self.coco.imgToAnns[self.ids[index]] if not a["iscrowd"] and min(a["bbox"][2:]) > 0]
        boxes = torch.tensor([a["bbox"] for a in objects], dtype=torch.float32).view(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        target = {
            "boxes": boxes,
            "labels": torch.tensor([self._labels[a["category_id"]] for a in objects], dtype=torch.int64),
        }
        for key in ["segmentation"] * masks + ["keypoints"] * keypoints:
            if lacking := [a["id"] for a in objects if not a.get(key)]:
                raise ValueError(f"annotation {lacking[0]} has no {key}, which this model trains on")
        if masks and objects:
            target["masks"] = torch.from_numpy(np.stack([self.coco.annToMask(a) for a in objects]))
        if keypoints and objects:
            target["keypoints"] = torch.tensor([a["keypoints"] for a in objects], dtype=torch.float32).view(
                len(objects), -1, 3
            )
        return target

    def results(self, index: int, found: dict[str, Any]) -> list[dict[str, Any]]:
        """One image's detections, in torchvision's form, as COCO results."""
        found = {name: np.asarray(torch.as_tensor(value).cpu()) for name, value in found.items()}
        rows = []
        for row, (x1, y1, x2, y2) in enumerate(found["boxes"].tolist()):
            result = {"image_id": self.ids[index], "category_id": self.categories[found["labels"][row] - 1]["id"]}
            result |= {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": float(found["scores"][row])}
            if "masks" in found:
                result["segmentation"] = rle.encode(np.asfortranarray(found["masks"][row, 0] > 0.5, np.uint8))
            if "keypoints" in found:
                result["keypoints"] = found["keypoints"][row].flatten().tolist()
            rows.append(result)
        return rows

    def average_precision(
        self, detect: Callable[[list[Tensor]], Any], progress: Callable[[range], Iterable[int]] = iter
    ) -> dict[str, float]:
        """COCO's AP for boxes and, where `detect` gives them, for masks and for COCO's 17 keypoints."""
        with torch.no_grad():
            results = [row for i in progress(range(len(self))) for row in self.results(i, detect([self.image(i)])[0])]
        if not results:
            return {"box": 0.0}
        kinds = {"box": "bbox"} | ({"mask": "segm"} if "segmentation" in results[0] else {})
        if len(results[0].get("keypoints", ())) == 17 * 3:  # the only kind whose tolerances COCO defines
            kinds["keypoint"] = "keypoints"
        scores = {}
        for name, kind in kinds.items():
            with contextlib.redirect_stdout(io.StringIO()):
                evaluation = COCOeval(self.coco, self.coco.loadRes(results), kind)
                evaluation.evaluate()
                evaluation.accumulate()
                evaluation.summarize()
            scores[name] = float(evaluation.stats[0])
        return scores


def mirrored(image: Tensor, target: Target) -> tuple[Tensor, Target]:
    """Flips boxes and masks left to right. Keypoints would also have to swap sides, so do not pass any."""
    x1, y1, x2, y2 = target["boxes"].unbind(1)
    flipped = target | {"boxes": torch.stack([image.size(2) - x2, y1, image.size(2) - x1, y2], dim=1)}
    return image.flip(2), flipped | ({"masks": target["masks"].flip(2)} if "masks" in target else {})
