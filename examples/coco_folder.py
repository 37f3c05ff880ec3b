"""Reads a COCO-format folder, and scores a detector on it. The folder holds images/, train.json and val.json."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roihead.data.coco import CocoFile, result_rows
from roihead.data.images import find_images, read_image
from roihead.structures.mask_forms import run_lengths

Target = dict[str, Tensor]


class CocoFolder:
    """One split. Labels number the categories in the order of their ids, from `first_label`.

    Args:
        categories: by default the split's own. Give val those of train, so that the labels agree.

    Attributes:
        first_label: 1, after the background. Set it to 0 for a model whose background comes last.
        as_detectron2: set it for a detectron2 model, whose keypoints are COCO's plus half a pixel.
    """

    def __init__(self, folder: Path, split: str, categories: list[dict[str, Any]] | None = None) -> None:
        self.folder, path = folder, folder / f"{split}.json"
        self.listed = CocoFile(path)
        self.coco, self.ids = self.listed.index, list(self.listed.images)
        self.categories = categories or self.listed.categories
        self.first_label, self.as_detectron2 = 1, False
        self._places = {category["id"]: place for place, category in enumerate(self.categories)}
        if not self.ids:
            raise ValueError(f"{path} lists no images")
        if (
            unknown := {annotation["category_id"] for annotation in self.coco.dataset["annotations"]}
            - self._places.keys()
        ):
            raise ValueError(f"{path} uses a category that the training split lacks, {unknown.pop()!r}")
        self._found: dict[Any, Path] = {}
        if not all(self._path(index).is_file() for index in range(len(self))):  # perhaps in another case
            self._found = {
                number: file for file, number in self.listed.identify(find_images([folder / "images"])).items()
            }
        for index in range(len(self)):
            if not self._path(index).is_file():
                raise FileNotFoundError(f"{path} lists {self._path(index)}, which does not exist")

    @property
    def class_names(self) -> list[str]:
        names = [category["name"] for category in self.categories]
        return ["background", *names] if self.first_label else [*names, "background"]

    def __len__(self) -> int:
        return len(self.ids)

    def _path(self, index: int) -> Path:
        named = self.folder / "images" / str(self.listed.images[self.ids[index]])
        found = self._found.get(self.ids[index], named)
        return found if str(found).casefold() == str(named).casefold() else named

    def image(self, index: int) -> Tensor:
        return torch.tensor(read_image(self._path(index))).permute(2, 0, 1).contiguous() / 255

    def target(self, index: int, masks: bool = False, keypoints: bool = False) -> Target:
        """The image's objects, without crowds and boxes of no size."""
        objects = [a for a in self.coco.imgToAnns[self.ids[index]] if not a["iscrowd"] and min(a["bbox"][2:]) > 0]
        boxes = torch.tensor([a["bbox"] for a in objects], dtype=torch.float32).view(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        target = {
            "boxes": boxes,
            "labels": torch.tensor([self._places[a["category_id"]] for a in objects]).long() + self.first_label,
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
            target["keypoints"][:, :, :2] += 0.5 * self.as_detectron2
        return target

    def results(self, index: int, found: dict[str, Any]) -> list[dict[str, Any]]:
        """One image's detections, in torchvision's form, as COCO results."""
        found = {name: np.asarray(torch.as_tensor(value).cpu()) for name, value in found.items()}
        if "masks" in found:
            found["masks"] = [run_lengths(mask[0] > 0.5) for mask in found["masks"]]
        rows: list[dict[str, Any]] = result_rows(
            found, self.ids[index], dict(enumerate(self.categories, self.first_label)), self.as_detectron2
        )
        return rows

    def average_precision(
        self, detect: Callable[[list[Tensor]], Any], progress: Callable[[range], Iterable[int]] = iter
    ) -> dict[str, float]:
        """COCO's AP for boxes and, where `detect` gives them, for masks and for COCO's 17 keypoints."""
        with torch.no_grad():
            results = [row for i in progress(range(len(self))) for row in self.results(i, detect([self.image(i)])[0])]
        scores: dict[str, float] = self.listed.average_precision(results, self.ids)
        return scores


def mirrored(image: Tensor, target: Target) -> tuple[Tensor, Target]:
    """Flips boxes and masks left to right. Keypoints would also have to swap sides, so do not pass any."""
    x1, y1, x2, y2 = target["boxes"].unbind(1)
    flipped = target | {"boxes": torch.stack([image.size(2) - x2, y1, image.size(2) - x1, y2], dim=1)}
    return image.flip(2), flipped | ({"masks": target["masks"].flip(2)} if "masks" in target else {})
