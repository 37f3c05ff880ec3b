"""The cases of the oriented ops, made from the upright ones."""

import torch

from .pyramid import POOL
from .selection import detections, proposals
from .targets import MATCH_BOXES, match_boxes
from .tensors import NAN, laid_out, spoil, turned


def oriented_pool(make, **options):
    given = make(**options)
    return given | {"boxes": turned(given["boxes"].float(), 200).to(given["boxes"].dtype)}


ORIENTED_POOL = POOL | {
    "in-place": {"layout": "channels_last", "channels": 64, "boxes": 5, "size": (30, 41), "ratio": 0, "aligned": True},
    "many-bins": {"output": (9, 8), "channels": 2, "boxes": 3},
    "many-boxes": POOL["many-boxes"] | {"boxes": 70},
    "long-runs": POOL["long-runs"] | {"size": (60, 70), "boxes": 4},
}


def as_oriented(given, weights, as_detectron2):
    """With the attributes of an oriented decoder."""
    kept = {name: value for name, value in given.items() if name not in ("coder_means", "clamp_both_signs")}
    return kept | {"coder_weights": weights, "as_detectron2": as_detectron2}


def oriented_detections(
    *, as_detectron2=False, unit=200, classes=3, boxes_per_row=None, rows=30, counts=(30, 11), **options
):
    given = detections(classes=classes, columns=5 * (boxes_per_row or classes), rows=rows, counts=counts, **options)
    given["proposals"] = turned(given["proposals"].flatten(0, 1), unit).view(len(counts), rows, 5)
    given["logits"] = given["logits"].sigmoid()
    given = {name.replace("logits", "class_scores"): value for name, value in given.items()}
    return as_oriented(given, [10.0, 9.0, 5.0, 4.0, 20.0], as_detectron2)


ORIENTED_DETECTIONS = {
    f"{name}{'-detectron2' * other}": options | {"as_detectron2": other}
    for other in (False, True)
    for name, options in {
        "usual": {"iou": 0.2},
        "half-strided": {"dtype": torch.float16, "layout": "strided", "max_detections": 7},
        "across-classes": {"across_classes": True, "boxes_per_row": 1, "classes": 19, "score": 0.9, "iou": 0.1},
        "background-last": {"background_last": True, "boxes_per_row": 2, "max_log_scale": 0.1, "min_size": 25.0},
        "nearly-upright": {"unit": 0.1, "spread": 0.0},
        "huge-angles": {"unit": 1e20},
        "not-finite": {"edit": spoil, "counts": (500, -3), "rows": 70},
        "no-rows": {"rows": 0},
    }.items()
}


def oriented_proposals(*, angles=None, **options):
    given = proposals(**{"top_per_level": 40, "max_proposals": 90, "iou_threshold": 0.3} | options)
    count, levels = 5 if angles else 6, len(given["maps"]) // 2
    for index, level in enumerate(given["maps"][levels:], levels):
        more = torch.cat([level, level.flip(3)], 1)[:, : level.size(1) // 4 * count] / 2
        given["maps"][index] = laid_out(more, options.get("layout"))
    return as_oriented(given, [1.0, 2.0, 1.0, 0.5, 1.5, 1.2][:count], bool(angles)) | {"angles": angles or []}


ORIENTED_PROPOSALS = {
    f"{name}{'-detectron2' * bool(angles)}": options | {"angles": angles}
    for angles in (None, [-60.0, 0.0, 420.0])
    for name, options in {
        "usual": {},
        "channels-last-half": {"layout": "channels_last", "dtype": torch.float16, "max_proposals": 19},
        "given-strides": {"strides": [4, 8, 16], "score_threshold": 0.9, "min_size": 12.0, "max_log_scale": 0.1},
        "ties": {"spread": 0.0, "images": 1, "per_cell": 6},
        "not-finite": {"edit": lambda level: level.masked_fill(torch.rand(level.shape) < 0.02, NAN)},
        "no-images": {"images": 0},
    }.items()
}


def match_oriented(*, edit=lambda tensor: tensor, dtype=torch.float32, unit=200, **options):
    given = match_boxes(**options)
    boxes, objects = (
        edit(turned(x.flatten(0, 1), unit).view(*x.shape[:2], 5)) for x in (given["boxes"], given["gt_boxes"])
    )
    return given | {"boxes": boxes.to(dtype), "gt_boxes": objects}


MATCH_ORIENTED = MATCH_BOXES | {"huge-angles": {"unit": 1e20, "ious": (0.3, 0.1)}}
