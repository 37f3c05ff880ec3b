"""Makes data sets with attributes from the shared labels, for the cases of accuracy.py."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pycocotools.mask

Record = dict[str, Any]


def tubes_with_sides(source: Path, folder: Path) -> Path:
    """Gives each tube the side of its box that its head is on, in place of its keypoints."""

    def change(record: Record) -> None:
        head_x, _, _, tail_x, _, _ = record.pop("keypoints")
        record["attributes"] = {"side": "left" if head_x < tail_x else "right"}

    return _changed_copy(source, folder, change)


def nuclei_with_areas(source: Path, folder: Path) -> Path:
    """Gives each nucleus the number of pixels in its mask, in place of the mask."""

    def change(record: Record) -> None:
        record["attributes"] = {"pixels": int(pycocotools.mask.area(record.pop("segmentation")))}

    return _changed_copy(source, folder, change)


def _changed_copy(source: Path, folder: Path, change: Callable[[Record], None]) -> Path:
    shutil.copytree(source / "images", folder / "images")
    for split in ("train.json", "val.json"):
        coco = json.loads((source / split).read_text())
        for record in coco["annotations"]:
            change(record)
        for category in coco["categories"]:
            category.pop("keypoints", None)
            category.pop("skeleton", None)
        (folder / split).write_text(json.dumps(coco))
    return folder
