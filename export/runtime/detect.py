"""`roihead detect`: from image files to COCO results and pictures."""

import collections
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roihead._files import replacing
from roihead.data.coco import CocoFile, Row, result_rows
from roihead.data.drawing import draw, load_font
from roihead.data.images import ImageSet, find_images
from roihead.data.pixels import Pixels

from .journal import Journal
from .predictor import Predictor

_LARGEST_JPEG = 65500, 65500
_LONGEST_STEM = 240  # bytes, which leaves room for a number and the suffix


@dataclass
class Outcome:
    images: int
    detections: int
    resumed: int  # images that an earlier run had finished
    skipped: int
    lost_pictures: int


def detect(
    predictor: Predictor,
    given: Sequence[Path],
    folder: Path,
    listed: CocoFile | None,
    draw_thresh: float | None,
    font: Path | None,
    journal: Journal,
) -> Outcome:
    """Writes `results.json` and, unless `draw_thresh` is None, `pictures/` in `folder`.

    Each image's rows go to the journal first. That stays if anything failed, for another try at just that.
    """
    metadata, pictures = predictor.metadata, folder / "pictures"
    if any(path.resolve().is_relative_to(pictures.resolve()) for path in given):
        raise ValueError(f"the pictures would replace the images in {pictures}. Give another folder with -o")
    images = ImageSet(find_images(given, exclude=pictures), listed, metadata.channels)
    categories = listed.by_label(metadata.num_classes, metadata.background, metadata.class_names) if listed else {}
    labels = {category["id"]: label for label, category in categories.items()}
    names = {} if draw_thresh is None else _picture_names(images.ids)
    load_font(font)
    folder.mkdir(parents=True, exist_ok=True)

    done: dict[Path, list[Row]] = {}
    for path in images.ids:
        entry = journal.get(path)
        if entry and entry["picture"] == names.get(path) and (not names or (pictures / names[path]).is_file()):
            done[path] = entry["rows"]
    resumed, lost = len(done), 0
    for path, pixels in images.read(path for path in images.ids if path not in done):
        try:
            [found] = predictor([pixels])
        except (RuntimeError, ValueError, MemoryError) as error:  # its size does not suit the model, or the runtime
            images.skip(path, error)
            continue
        for label in [] if listed else found["labels"].tolist():
            categories[label], labels[label] = {"id": label, "name": metadata.name_of(label)}, label
        rows = done[path] = result_rows(found, images.ids[path], categories, metadata.is_detectron2)
        picture = names.get(path)
        if picture and draw_thresh is not None:
            try:
                _save_picture(
                    pictures / picture, pixels, [row for row in rows if row["score"] >= draw_thresh], labels, font
                )
            except (OSError, ValueError, MemoryError) as error:
                images.report(f"cannot write {pictures / picture}", error)
                picture, lost = None, lost + 1
        journal.add(path, {"rows": rows, "picture": picture})
    if not done:
        raise ValueError("no image could be run, so there are no results")

    results = [
        row | {"image_id": number, "file_name": str(path)}
        for path, number in images.ids.items()
        for row in done.get(path, ())
    ]
    with replacing(folder / "results.json") as draft:
        draft.write_text(json.dumps(results), encoding="utf-8")
    if not (images.failed or lost):
        journal.path.unlink()
    return Outcome(len(done), len(results), resumed, len(images.failed), lost)


def _save_picture(path: Path, pixels: Pixels, rows: list[Row], labels: dict[Any, int], font: Path | None) -> None:
    picture = draw(pixels, rows, labels, font)
    picture.thumbnail(_LARGEST_JPEG)
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as draft:
        picture.save(draft, quality=90)


def _picture_names(paths: Iterable[Path]) -> dict[Path, str]:
    """Images of one name, from different folders or in different formats, each get a picture."""
    names, taken, counts = {}, set[str](), collections.Counter[str]()
    for path in paths:
        stem = path.stem
        while len(bytes(Path(stem))) > _LONGEST_STEM:
            stem = stem[:-1]
        name = f"{stem}.jpg"
        while name.casefold() in taken:
            counts[stem.casefold()] += 1
            name = f"{stem}-{counts[stem.casefold()] + 1}.jpg"
        taken.add(name.casefold())
        names[path] = name
    return names
