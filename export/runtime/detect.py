"""`roihead detect`: from image files to COCO results and pictures."""

import json
from collections.abc import Sequence
from pathlib import Path

from roihead._files import replacing
from roihead.data.coco import CocoFile, Row, result_rows
from roihead.data.drawing import draw
from roihead.data.images import ImageSet, find_images

from .predictor import Predictor

_LARGEST_JPEG = 65500, 65500


def detect(
    predictor: Predictor, given: Sequence[Path], folder: Path, listed: CocoFile | None, draw_thresh: float | None
) -> tuple[ImageSet, list[Row]]:
    """Writes `results.json` and, unless `draw_thresh` is None, `pictures/` in `folder`."""
    metadata, pictures = predictor.metadata, folder / "pictures"
    if any(path.resolve().is_relative_to(pictures.resolve()) for path in given):
        raise ValueError(f"the pictures would replace the images in {pictures}. Give another folder with -o")
    images = ImageSet(find_images(given, exclude=pictures), listed, metadata.channels)
    categories = listed.by_label(metadata.num_classes, metadata.background, metadata.class_names) if listed else {}
    folder.mkdir(parents=True, exist_ok=True)
    results: list[Row] = []
    taken: set[str] = set()
    with replacing(folder / "results.json") as draft:
        for path, pixels in images:
            try:
                [found] = predictor([pixels])
            except (RuntimeError, ValueError) as error:  # its size does not suit the model, or the runtime
                images.skip(path, error)
                continue
            for label in [] if listed else found["labels"].tolist():
                categories[label] = {"id": label, "name": metadata.name_of(label)}
            rows = result_rows(found, images.ids[path], categories)
            results += [row | {"file_name": str(path)} for row in rows]
            if draw_thresh is not None:
                labels = {category["id"]: label for label, category in categories.items()}
                picture = draw(pixels, [row for row in rows if row["score"] >= draw_thresh], labels)
                picture.thumbnail(_LARGEST_JPEG)
                pictures.mkdir(exist_ok=True)
                with replacing(pictures / _free_name(path.stem, taken)) as picture_draft:
                    picture.save(picture_draft, quality=90)
        if len(images.failed) == len(images.ids):
            raise ValueError("no image could be run, so there are no results")
        draft.write_text(json.dumps(results), encoding="utf-8")
    return images, results


def _free_name(stem: str, taken: set[str]) -> str:
    """Images of one name, from different folders or in different formats, each get a picture."""
    name, number = f"{stem}.jpg", 1
    while name.casefold() in taken:
        number += 1
        name = f"{stem}-{number}.jpg"
    taken.add(name.casefold())
    return name
