"""`roihead eval`: scores an ONNX file or an engine on labelled images."""

import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm import tqdm

from .._files import PathLike, atomic_write, read_text
from ..data.coco import Row, by_label, result_rows
from ..data.drawing import draw
from ..data.labels import Labels, instances, read_labels
from ..data.labels.folder import split_named
from ..data.pixels import Pixels, as_image, read_pixels
from ..data.rasters import Raster, open_image
from ..inference.predictor import Predictor
from ..structures.annotations import Example, Size, kinds_of
from ..structures.bands import Bands
from ..structures.metadata import Metadata
from .metrics import Matched, Scores, match, mistakes

_NEEDS = {"bbox": "boxes", "segm": "masks", "keypoints": "keypoints"}
_WORST = 12
_LARGEST_PICTURE = 4000, 4000

Detect = Callable[[Any], list[Row]]  # of pixels or a Raster


def evaluate(
    path: PathLike,
    data: PathLike,
    *,
    split: str | None = None,
    output: PathLike | None = None,
    provider: str | None = None,
    tile: int | None = None,
    overlap: float = 0.2,
    bands: Sequence[int] | None = None,
    value_range: Sequence[float] | None = None,
    oriented: bool = False,
) -> dict[str, Any]:
    """Scores an ONNX file or an engine. It needs no torch.

    Args:
        data: a folder, a COCO file or a data.yaml.
        split: "train", "val" or "test". By default "val", and all the images where the data has no splits.
        output: a folder for report.json, a plot of precision against recall, and pictures of the worst images.
        provider, tile, overlap, bands, value_range: as in `Predictor`.
        oriented: scores an upright model as an oriented one always is: by rotated IoU with the objects' rectangles.

    Returns:
        `ap`, `ap50` and `ap75`, each with `bbox` and, where they apply, `segm` and `keypoints`. `classes` has each
        class's AP in that form, `best_f1` a score threshold with its figures, `worst` the images with most mistakes,
        and `images` and `left_out` their counts.
    """
    options: dict[str, Any] = {"tile": tile, "overlap": overlap, "bands": bands, "value_range": value_range}
    labels, predictor = read_labels(data), Predictor(path, masks="rle", provider=provider, **options)
    metadata, (examples, splits) = predictor.metadata, _chosen(labels, split, Path(path), Path(data))
    for problem in labels.problems(splits):
        warnings.warn(problem, stacklevel=2)
    categories = _categories(labels, metadata, data)
    if oriented := oriented or metadata.oriented:
        examples = [example.oriented() for example in examples]
    kinds = scored_kinds(examples, predictor.outputs)
    if output is not None:
        Path(output, "worst").mkdir(parents=True, exist_ok=True)

    def detect(image: Any) -> list[Row]:
        return result_rows(
            predictor([image if isinstance(image, Raster) else as_image(image)])[0],
            0,
            categories,
            metadata.is_detectron2,
        )

    done = dict(match_each(examples, detect, metadata, kinds, oriented))
    scores = Scores(list(done.values()))
    best = scores.best_f1()
    wrong = {index: mistakes(matched, best["threshold"]) for index, matched in done.items()}
    worst = [index for index in sorted(wrong, key=lambda index: -sum(wrong[index]))[:_WORST] if sum(wrong[index])]
    report = {
        "images": len(done),
        "left_out": len(examples) - len(done) + sum(len(x) for own in splits for x in labels.left_out[own].values()),
        **{name: scores.ap(level) for name, level in (("ap", slice(None)), ("ap50", 0), ("ap75", 5))},
        "classes": {
            name: {kind: float(own[name].mean()) for kind, own in scores.curves.items() if name in own}
            for name in labels.class_names()
            if name in scores.curves["bbox"]
        },
        "best_f1": best,
        "worst": [{"file": examples[i].path, "missed": wrong[i][0], "wrong": wrong[i][1]} for i in worst],
    }
    if output is not None:
        from .plots import plot_precision

        with atomic_write(Path(output, "report.json")) as draft:
            draft.write_text(json.dumps(report, indent=2), encoding="utf-8")
        plot_precision(scores, Path(output, "precision_recall.png"))
        colours = {name: number for number, name in enumerate(labels.class_names(), start=1)}
        for place in range(_WORST):
            (picture := Path(output, "worst", f"{place + 1:02}.jpg")).unlink(missing_ok=True)
            if place < len(worst):
                pixels = open_image(Path(examples[worst[place]].path), metadata.pixel_format)
                rows = [row for row in detect(pixels) if row["score"] >= best["threshold"]]
                _save_pair(picture, examples[worst[place]], pixels, rows, colours)
    return report


def scored_kinds(examples: Sequence[Example], outputs: Sequence[str]) -> list[str]:
    """What both the labels and the model have."""
    return [kind for kind in kinds_of(x for example in examples for x in example.objects) if _NEEDS[kind] in outputs]


def match_each(
    examples: Sequence[Example],
    detect: Detect,
    metadata: Metadata,
    kinds: Sequence[str],
    oriented: bool,
    progress: bool = True,
) -> Iterator[tuple[int, Matched]]:
    """By the example's index. A damaged image is named and skipped."""
    for index, example in enumerate(tqdm(examples, "scoring", disable=None if progress else True, leave=False)):
        if (pixels := pixels_of(example.path, example.size, metadata.pixel_format, bool(metadata.tile))) is not None:
            yield index, match(example.objects, detect(pixels), example.size, kinds, oriented)


def pixels_of(path: str, size: Size, bands: Bands, is_tiled: bool) -> Raster | Pixels | None:
    try:
        pixels = open_image(Path(path), bands) if is_tiled else read_pixels(Path(path), bands)
        if pixels.shape[:2] != size:
            raise ValueError("its pixels have another size than its header states")
    except Exception as error:  # a damaged file can raise nearly anything
        warnings.warn(f"skipped {path}: {error}", stacklevel=2)
        return None
    return pixels


def _chosen(labels: Labels, asked: str | None, model: Path, data: Path) -> tuple[list[Example], list[str]]:
    """The images, and the splits that they are from."""
    split = split_named(asked or "val")
    if split and split in labels.splits:
        return labels.splits[split], [split]
    if asked is None and len(labels.splits) == 1 and not _was_trained_on(model, labels):
        if "train" in labels.splits:
            warnings.warn(f"{data} has only a training split, so that is what is scored", stacklevel=3)
        return next(iter(labels.splits.values())), list(labels.splits)
    training, validation, is_made = labels.for_training()
    if not is_made or split not in ("train", "val"):
        raise ValueError(f"{data} has no split {asked!r}. It has {', '.join(filter(None, labels.splits)) or 'none'}")
    warnings.warn(f"{data} has no validation split, so this takes the one that `roihead train` makes", stacklevel=3)
    return validation if split == "val" else training, ["train", ""]


def _was_trained_on(model: Path, labels: Labels) -> bool:
    settings = model.with_name("settings.json")
    return settings.is_file() and labels.digest() in read_text(settings)


def _categories(labels: Labels, metadata: Metadata, data: PathLike) -> dict[int, Row]:
    """The class of each of the model's labels, as far as the data has it."""
    used, own = labels.class_names(), metadata.class_names
    ids = {name: key for key, name in labels.categories.items()}
    listed = [{"id": ids.get(name, place), "name": name} for place, name in enumerate(used, start=1)]
    if not own and labels.categories and len(used) + 1 != metadata.num_classes:
        listed = [{"id": key, "name": name} for key, name in labels.categories.items()]
    found = by_label(listed, data, metadata.num_classes, metadata.background, own)
    is_by_name = own and all(own[label].casefold() == row["name"].casefold() for label, row in found.items())
    if not is_by_name and (len(found) > 1 or (own and used != [instances.NAME])):
        pairs = ", ".join(f"{metadata.name_of(label)} is {row['name']}" for label, row in found.items())
        warnings.warn(f"the model's classes are matched by their order, and not by name: {pairs}", stacklevel=3)
    return found


def _save_pair(
    path: Path, example: Example, pixels: Raster | Pixels, rows: list[Row], colours: Mapping[str, int]
) -> None:
    """The labels on the left, and the detections on the right."""
    truth = []
    for item in (item for item in example.objects if item.has_size and not item.is_crowd):
        x1, y1, x2, y2 = item.box
        points = item.keypoints or ()
        seen = [number for i in range(0, len(points), 3) if points[i + 2] for number in points[i : i + 3]]
        row: Row = {"category_name": item.name, "bbox": item.rectangle or [x1, y1, x2 - x1, y2 - y1], "keypoints": seen}
        truth.append(row | ({"segmentation": item.run_lengths(example.size)} if item.shape else {}))
    sides = [
        draw(pixels, [row | {"category_id": row["category_name"]} for row in side], defaultdict(int, colours))
        for side in (truth, rows)
    ]
    pair = Image.new("RGB", (2 * sides[0].width, sides[0].height))
    for index, side in enumerate(sides):
        pair.paste(side, (index * side.width, 0))
    pair.thumbnail(_LARGEST_PICTURE)
    with atomic_write(path) as draft:
        pair.save(draft, quality=90)
