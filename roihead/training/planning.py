"""Measures a data set, and chooses the model, sizes, anchors, limits and schedule that suit it. No torch."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._numbers import ceil_div, round_up
from ..models.spec import ModelSpec
from ..structures.annotation import Annotation, labelled_iou_types
from ..structures.dataset import Dataset, Sample, annotations_of, list_some
from .band_statistics import BandStatistics

_CPU_MODEL = "small"
_GPU_MODELS = {
    "bbox": "fasterrcnn_resnet50_fpn_v2",
    "segm": "maskrcnn_resnet50_fpn_v2",
    "keypoints": "keypointrcnn_resnet50_fpn",
}
_LABEL_WORDS = {"bbox": "boxes", "segm": "masks", "keypoints": "keypoints"}
DEFAULT_BATCH = 2
_EPOCHS = 12
_MIN_STEPS = 1000
# The designed models learn sooner.
_DESIGNED_MODELS = ("nano", "small", "medium")
_DESIGNED_EPOCHS = 8
_DESIGNED_MIN_STEPS = 800
_MAX_IMAGES_PER_STEP = 16  # over all processes. The default learning rates are not meant for more

SMALL_OBJECT_PIXELS = 24  # the side that 95% of the objects should reach after resizing, if the images allow it
_MIN_IMAGE_SIDE = 320
MAX_IMAGE_SIDE = 800
_MAX_ENLARGEMENT = 1.25
_SIZE_FACTORS = {"medium": 1.25}  # this model spends part of its time on larger images
SIZE_MULTIPLE = 32
_MIN_ANCHOR = 8
_MAX_ANCHOR = 32
_MAX_ANCHOR_ELONGATION = 10
_DETECTIONS_PER_OBJECT = 1.4  # the limit on detections leaves this much room over the fullest image's objects
_MIN_DETECTIONS = 100
_DETECTIONS_MULTIPLE = 50
_KEYPOINT_DETECTIONS_MULTIPLE = 10
# The limits on an image's longer side, as multiples of its shorter side.
_MIN_ELONGATION = 4 / 3
_MAX_ELONGATION = 3


class ModelChoices(NamedTuple):
    """The part of a run's `Settings` that `plan_model` needs."""

    model: str
    size: int | None
    tile: int | None
    oriented: bool


def default_model(samples: Sequence[Sample], on_gpu: bool) -> str:
    if not on_gpu:
        return _CPU_MODEL
    richest_labels = labelled_iou_types(annotations_of(samples))[-1]
    return _GPU_MODELS[richest_labels]


def default_steps(model: str, samples: Sequence[Sample], tile: int | None, images_per_step: int) -> int:
    epochs, min_steps = (_DESIGNED_EPOCHS, _DESIGNED_MIN_STEPS) if model in _DESIGNED_MODELS else (_EPOCHS, _MIN_STEPS)
    return max(epochs * len(epoch_samples(samples, tile)) // images_per_step, min_steps)


def max_batch(samples: Sequence[Sample], tile: int | None, processes: int) -> int:
    """Returns the largest useful batch for each process: one with which the epochs still take `_MIN_STEPS` steps."""
    images_per_step = min(_EPOCHS * len(epoch_samples(samples, tile)) // _MIN_STEPS, _MAX_IMAGES_PER_STEP)
    return images_per_step // processes


def max_objects(samples: Sequence[Sample], tile: int | None) -> int:
    """Returns the number of annotations in the fullest image, or in the fullest tile of a grid."""
    distinct_samples = list({id(sample): sample for sample in samples}.values())  # an epoch repeats a large image
    parts = _split_into_tiles(distinct_samples, tile) if tile else distinct_samples
    return max(len(sample.annotations) for sample in parts)


def epoch_samples(samples: Sequence[Sample], tile: int | None) -> list[Sample]:
    """Returns the samples of one epoch.

    With tiles, an image appears once for each tile that it would fill, but at most once more than it has annotations.
    """
    if not tile:
        return list(samples)
    epoch = []
    for sample in samples:
        height, width = sample.size
        tile_count = ceil_div(height, tile) * ceil_div(width, tile)
        epoch += [sample] * min(tile_count, len(sample.annotations) + 1)
    return epoch


def upright_share(samples: Sequence[Sample]) -> float:
    """Returns the share of the oriented boxes that are exactly upright."""
    angles = [annotation.oriented_box[4] for annotation in annotations_of(samples) if annotation.oriented_box]
    return float(np.mean([angle % 90 == 0 for angle in angles]))


def default_flips(dataset: Dataset, samples: Sequence[Sample], report: Callable[[str], None]) -> str:
    """Returns "horizontal", or "none" for keypoints whose sides are unknown."""
    has_keypoints = any(annotation.has_labelled_keypoints for annotation in annotations_of(samples))
    if not has_keypoints or dataset.keypoint_flip_indices() is not None:
        return "horizontal"
    report("Nothing says which keypoints are left and right, so images are not flipped")
    return "none"


def default_rotation(samples: Sequence[Sample], report: Callable[[str], None]) -> float:
    """Returns the largest rotation in degrees: 180, or 0 if most boxes but not all are exactly upright.

    Small, round masks get upright rectangles at any angle, so a rotated image would contradict their labels. If all
    boxes are upright, only rotated images can teach an angle.
    """
    share = upright_share(samples)
    if not 0.5 < share < 1:
        return 180.0
    report(f"{share:.0%} of the rectangles are exactly upright, so images are not rotated. --rotation rotates them")
    return 0.0


def plan_model(
    settings: ModelChoices,
    samples: Sequence[Sample],
    class_names: list[str],
    statistics: BandStatistics | None,
) -> ModelSpec:
    """Returns the spec of a model for these training images, with their bands and range."""
    spec = plan_geometry(settings.model, samples, class_names, settings.size, settings.tile)
    if settings.oriented:
        spec = dataclasses.replace(spec, oriented=True, anchor_elongations=_anchor_elongations(samples))
    return spec if statistics is None else dataclasses.replace(spec, **statistics._asdict())


def _anchor_elongations(samples: Sequence[Sample]) -> list[float]:
    """Returns the shapes of the rotated anchors: the objects' median, or two shapes if the objects differ much."""
    boxes = np.array([annotation.oriented_box for annotation in annotations_of(samples) if annotation.is_object])
    elongations = np.clip(boxes[:, 2] / boxes[:, 3], 1, _MAX_ANCHOR_ELONGATION)
    squat, median, slender = np.quantile(elongations, [0.15, 0.5, 0.85]).round(2).tolist()
    return [squat, slender] if slender > 2 * squat else [median]


def plan_geometry(
    source: str, samples: Sequence[Sample], class_names: list[str], size: int | None = None, tile: int | None = None
) -> ModelSpec:
    """Chooses the branches, image size, anchors and limits. `size` is the user's choice of the shorter side."""
    if tile:
        samples = list(_split_into_tiles(samples, tile))
    objects = [annotation for annotation in annotations_of(samples) if annotation.is_object]
    image_sides = [min(sample.size) for sample in samples for item in sample.annotations if item.is_object]
    boxes = np.array([annotation.box for annotation in objects])
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    # The sizes of the small and of the large objects, as shares of their image's shorter side.
    small, large = np.quantile(np.sqrt(widths * heights) / image_sides, [0.05, 0.99])

    if size is None:
        median_side = np.median([min(sample.size) for sample in samples])
        wanted = max(SMALL_OBJECT_PIXELS / small, _MIN_IMAGE_SIDE)
        limit = min(_MAX_ENLARGEMENT * median_side, max(MAX_IMAGE_SIDE, tile or 0))
        size = round_up(math.ceil(min(wanted, limit) * _SIZE_FACTORS.get(source, 1)), SIZE_MULTIPLE)
    elongation = np.quantile([max(sample.size) / min(sample.size) for sample in samples], 0.99)
    max_size = round_up(math.ceil(size * np.clip(elongation, _MIN_ELONGATION, _MAX_ELONGATION)), SIZE_MULTIPLE)

    # `anchor` is the smallest anchor's side, which should suit the small objects. The largest anchor is 16 times as
    # large, and should reach half the size of the large objects, so `anchor` is at least 1/32 of their size.
    anchor = np.clip(max(small, large / 32) * size, _MIN_ANCHOR, _MAX_ANCHOR)
    # The usual ratios 0.5, 1 and 2 are widened, to at most 1:10, so that they span 90% of the objects.
    flat_ratio, tall_ratio = np.quantile(heights / widths, [0.05, 0.95])
    aspect_ratios = [float(np.clip(flat_ratio, 0.1, 0.5)), 1.0, float(np.clip(tall_ratio, 2, 10))]

    iou_types = labelled_iou_types(objects)
    keypoints = max(len(annotation.keypoints or ()) // 3 for annotation in objects) if "keypoints" in iou_types else 0
    flags = {flag for item in objects if item.has_labelled_keypoints for flag in (item.keypoints or ())[2::3]}
    visible_flag = 2 if max(flags, default=2) > 1 else 0.5  # COCO's flags, or torchvision's 0 and 1
    classes_with_masks = {annotation.class_name for annotation in objects if annotation.segmentation is not None}
    object_count = max_objects(samples, tile=None)
    return ModelSpec(
        source=source,
        class_names=class_names,
        masks="segm" in iou_types,
        keypoints=keypoints,
        aspect_ratios=[round(ratio, 2) for ratio in aspect_ratios],
        detections=detection_limit(object_count, has_keypoints=keypoints > 0),
        size=(size, max_size),
        anchor=float(round(anchor)),
        tile=tile,
        keypoint_visibility=any(flag < visible_flag for flag in flags),
        visible_flag=visible_flag,
        max_objects=object_count,
        classes_without_masks=[name for name in class_names if name not in classes_with_masks],
    )


def detection_limit(object_count: int, has_keypoints: bool) -> int:
    """Returns the limit on detections for images of up to this many objects.

    A GPU runs the branches on every slot. Spare slots cost little, except in a keypoint branch.
    """
    wanted = math.ceil(_DETECTIONS_PER_OBJECT * object_count)
    if has_keypoints and wanted < _MIN_DETECTIONS:
        return round_up(wanted, _KEYPOINT_DETECTIONS_MULTIPLE)
    return round_up(max(wanted, _MIN_DETECTIONS), _DETECTIONS_MULTIPLE)


def describe_dataset(dataset: Dataset, splits: Mapping[str, list[Sample]]) -> list[str]:
    """Returns lines that say what training gets, and what it leaves out."""
    iou_types = labelled_iou_types(annotations_of(dataset.samples()))
    class_names = dataset.class_names()
    lines = [f"Read {dataset.format} labels with {' and '.join(_LABEL_WORDS[name] for name in iou_types)}"]
    paths_by_reason = defaultdict(list)
    for split, samples in splits.items():
        heading = f"  {split}: {len(samples):,} images"
        background_count = sum(not sample.annotations for sample in samples)
        if background_count:
            heading += f", {background_count:,} of them background"
        counts = Counter(annotation.class_name for annotation in annotations_of(samples) if annotation.is_object)
        lines += [heading, "    " + ", ".join(f"{name} {counts[name]:,}" for name in class_names)]
        for sample in samples:
            for annotation in sample.annotations:
                reason = annotation.reason_not_trained(sample.size)
                if reason:
                    paths_by_reason[reason].append(sample.path)
    empty_classes = [name for name in dataset.categories.values() if name not in class_names]
    if empty_classes:
        lines.append(f"No classes, since they have no objects: {list_some(empty_classes)}")
    for reason, paths in paths_by_reason.items():
        lines.append(f"Not trained on: {len(paths):,} {reason}, in {list_some(paths)}")
    lines += _describe_partial_labels([item for item in annotations_of(dataset.samples()) if item.is_object], iou_types)
    return lines + dataset.describe_skipped() + dataset.describe_notes()


def _describe_partial_labels(objects: Sequence[Annotation], iou_types: Sequence[str]) -> list[str]:
    """Returns a line each for masks and for keypoints, if only some of the objects have them."""
    lines = []
    without_masks = [item.class_name for item in objects if item.segmentation is None]
    without_keypoints = [item.class_name for item in objects if not item.has_labelled_keypoints]
    for iou_type, names in (("segm", without_masks), ("keypoints", without_keypoints)):
        words = _LABEL_WORDS[iou_type]
        if iou_type in iou_types and names:
            counts = list_some(f"{name} {count:,}" for name, count in Counter(names).items())
            lines.append(f"No {words} on {len(names):,} objects, which train all but the {words}: {counts}")
        elif 0 < len(names) < len(objects):
            lines.append(f"Only {len(objects) - len(names):,} objects have {words}, which is too few to train {words}")
    return lines


def describe_outputs(spec: ModelSpec) -> str:
    """Returns words such as "boxes and masks"."""
    outputs = ["oriented boxes" if spec.oriented else "boxes"]
    if spec.masks:
        outputs.append("masks")
    if spec.keypoints:
        outputs.append(f"{spec.keypoints} keypoints" + (" with their visibility" if spec.keypoint_visibility else ""))
    return " and ".join(outputs)


def describe_inputs(spec: ModelSpec) -> list[str]:
    """Returns a line each for the tiles, the bands and the range, if the model has them."""
    lines = []
    if spec.tile:
        lines.append(f"  tiles: {spec.tile} pixels")
    if spec.bands:
        lines.append(f"  bands: {', '.join(map(str, spec.bands))}")
    if spec.value_range:
        black, white = spec.value_range
        lines.append(f"  range: {black:g} to {white:g}")
    return lines


def _split_into_tiles(samples: Sequence[Sample], side: int) -> Iterator[Sample]:
    """Yields a sample for each tile that holds the top left corner of an object."""
    for sample in samples:
        annotations_by_tile = defaultdict(list)
        for annotation in sample.annotations:
            x1, y1, _, _ = annotation.box
            annotations_by_tile[x1 // side, y1 // side].append(annotation)
        for annotations in annotations_by_tile.values():
            yield Sample(sample.path, (side, side), annotations)
