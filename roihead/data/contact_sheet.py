"""A sheet of some of a data set's images, with their labels drawn on them."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from .._files import printable
from .._numbers import ceil_div, evenly_spaced
from ..structures.annotation import Annotation
from ..structures.dataset import Sample, annotations_of
from ..structures.detections import Conventions
from ..structures.masks import CroppedMask, encode_rle
from .drawing import draw, load_font
from .images import ArrayImage, ImageSource
from .sample_reader import SampleReader

_MAX_IMAGES = 16
_COLUMNS = 4
_CELL_SIDE = 512
_CAPTION_HEIGHT = 24
_MARGIN = 6
_MAX_CAPTION_LENGTH = 48
_MIN_OBJECT_SIDE = 6  # in the sheet's pixels. An image whose objects would be smaller is shown in part
_MIN_CROP_SIDE = 1024
_IGNORED = "(ignored)"


def draw_contact_sheet(
    splits: Mapping[str, Sequence[Sample]],
    reader: SampleReader,
    oriented: bool = False,
    font_file: Path | None = None,
    skeleton: Sequence[Sequence[int]] = (),
) -> Image.Image | None:
    """Returns the sheet, or None if none of its images can be read.

    Args:
        splits: the samples, by the name that their captions start with.
        reader: opens the images, and reports those that cannot be read.
        oriented: draws the oriented box of every object, and not only of those that were labelled with one.
        font_file: the font of the names, or None for the default.
        skeleton: the pairs of keypoints to join.
    """
    class_names = [*sorted({item.class_name for split in splits.values() for item in annotations_of(split)}), _IGNORED]
    cells = []
    for split, sample in _choose_images(splits):
        image = reader.open(sample)
        if image is None:
            continue
        try:
            shown, part = _visible_part(sample, image)
            picture = _draw_labels(shown, part, class_names, oriented, font_file, skeleton)
        except (OSError, ValueError) as error:  # a large image is only decoded here
            reader.skip(sample.path, error)
            continue
        name = printable(os.path.basename(sample.path), "\\n")[-_MAX_CAPTION_LENGTH:]
        cells.append((f"{split}: {name}" if part is image else f"{split}: part of {name}", picture))
    return _arrange(cells, font_file) if cells else None


def _choose_images(splits: Mapping[str, Sequence[Sample]]) -> list[tuple[str, Sample]]:
    """Returns an image of each split, then one of each class from the rarest on, and then evenly spaced ones."""
    images = [(split, sample) for split, samples in splits.items() for sample in samples]
    first_of_split: dict[str, int] = {}
    first_of_class: dict[str, int] = {}
    counts: Counter[str] = Counter()
    for index, (split, sample) in enumerate(images):
        first_of_split.setdefault(split, index)
        for annotation in sample.annotations:
            first_of_class.setdefault(annotation.class_name, index)
            counts[annotation.class_name] += 1
    rarest_first = [first_of_class[name] for name in sorted(counts, key=counts.__getitem__)]
    wanted = [*first_of_split.values(), *rarest_first, *evenly_spaced(range(len(images)), _MAX_IMAGES)]
    return [images[index] for index in sorted(list(dict.fromkeys(wanted))[:_MAX_IMAGES])]


def _visible_part(sample: Sample, image: ImageSource) -> tuple[Sample, ImageSource]:
    """Returns the sample and its image or, if its objects would be too small to see, a crop around one of them."""
    boxes = np.array([annotation.box for annotation in sample.annotations if annotation.has_size])
    if len(boxes) == 0:
        return sample, image
    object_side = np.median((boxes[:, 2:] - boxes[:, :2]).max(1))
    side = max(round(_CELL_SIDE * object_side / _MIN_OBJECT_SIDE), _MIN_CROP_SIDE)
    if max(image.size) <= side:
        return sample, image
    x, y, _, _ = boxes[len(boxes) // 2]
    height, width = (min(length, _MIN_CROP_SIDE) for length in image.size)
    top = int(np.clip(y - height / 2, 0, image.size[0] - height))
    left = int(np.clip(x - width / 2, 0, image.size[1] - width))
    crop = ArrayImage(image.read(np.s_[top : top + height, left : left + width]))
    annotations = []
    for annotation in sample.annotations:
        x1, y1, x2, y2 = annotation.box
        if x2 > left and y2 > top and x1 < left + width and y1 < top + height:
            annotations.append(_crop_annotation(annotation, sample, top, left, crop))
    return Sample(sample.path, crop.size, annotations), crop


def _crop_annotation(annotation: Annotation, sample: Sample, top: int, left: int, crop: ImageSource) -> Annotation:
    cropped = annotation._replace(box=np.subtract(annotation.box, [left, top, left, top]).tolist())
    if annotation.oriented_box:
        cropped = cropped.with_oriented_box(np.subtract(annotation.oriented_box, [left, top, 0, 0, 0]))
    if annotation.keypoints:
        keypoints = np.reshape(annotation.keypoints, (-1, 3)) - [left, top, 0]
        cropped = cropped._replace(keypoints=keypoints.ravel().tolist())
    if annotation.segmentation:
        pixels = np.zeros(crop.size, bool)
        view, mask = annotation.to_cropped_mask(sample.size).overlapping_views(pixels, top, left)
        view[...] = mask
        cropped = cropped._replace(segmentation=encode_rle(CroppedMask(pixels, 0, 0), crop.size))
    return cropped


def _draw_labels(
    sample: Sample,
    image: ImageSource,
    class_names: list[str],
    oriented: bool,
    font_file: Path | None,
    skeleton: Sequence[Sequence[int]],
) -> Image.Image:
    annotations = [
        annotation._replace(class_name=_IGNORED, is_crowd=False) if annotation.is_crowd else annotation
        for annotation in sample.annotations
    ]
    oriented = oriented or any(annotation.oriented_box for annotation in annotations)
    detections = sample._replace(annotations=annotations).to_detections(class_names, oriented)
    detections.conventions = Conventions(skeleton=skeleton)
    has_several_classes = len(set(class_names) - {_IGNORED}) > 1
    return draw(image, detections, font_file, fit=_CELL_SIDE, by_class=has_several_classes)


def _arrange(cells: Sequence[tuple[str, Image.Image]], font_file: Path | None) -> Image.Image:
    """Lays the pictures out in rows, each below its caption."""
    columns = min(len(cells), _COLUMNS)
    cell_width = _CELL_SIDE + _MARGIN
    cell_height = _CAPTION_HEIGHT + max(picture.height for _, picture in cells) + _MARGIN
    sheet = Image.new("RGB", (columns * cell_width + _MARGIN, ceil_div(len(cells), columns) * cell_height), "white")
    pen = ImageDraw.Draw(sheet)
    font = load_font(font_file, size=14)
    for index, (caption, picture) in enumerate(cells):
        row, column = divmod(index, columns)
        left = _MARGIN + column * cell_width
        top = row * cell_height
        pen.text((left, top + _MARGIN), caption, fill="black", font=font)
        sheet.paste(picture, (left, top + _CAPTION_HEIGHT))
    return sheet
