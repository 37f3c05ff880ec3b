"""The cases of the ops that select proposals, detections and rows."""

import math

import torch

from .tensors import in_layout, random_boxes, with_non_finite

DECODER = {"coder_means": [0.0] * 4, "max_log_scale": math.log(1000 / 16), "clamp_both_signs": False}
OTHER_DECODER = {"coder_means": [0.1, -0.2, 0.05, 0.0], "max_log_scale": 0.1, "clamp_both_signs": True, "min_size": 9.0}


def detections(
    *, counts=(111, 40), rows=111, classes=5, columns=None, score=0.05, iou=0.5, dtype=torch.float32,
    layout="contiguous", edit=lambda tensor: tensor, spread=2.0, **attributes,
):  # fmt: skip
    images = len(counts)
    proposals = random_boxes(images * rows, 200, 300, smallest=20).view(images, rows, 4)
    logits = (torch.randn(images, rows, classes) * spread).to(dtype)
    deltas = torch.randn(images, rows, columns or 4 * classes).to(dtype)
    return {
        "proposals": in_layout(edit(proposals), layout),
        "proposal_count": torch.tensor(counts, dtype=torch.int32),
        "image_sizes": torch.tensor(
            [[200 - 30 * image, 300 - 50 * image] for image in range(images)], dtype=torch.int32
        ),
        "logits": in_layout(edit(logits), layout),
        "deltas": in_layout(edit(deltas), layout),
        "score_threshold": torch.tensor([score]),
        "iou_threshold": torch.tensor([iou]),
        "max_detections": 100,
        "background_last": False,
        "across_classes": False,
        "coder_weights": [10.0, 10.0, 5.0, 5.0],
        **DECODER,
        "min_size": 0.01,
    } | attributes


DETECTIONS = {
    "default": {},
    "coco": {"classes": 91, "rows": 150, "counts": (150,)},
    "half-strided": {"dtype": torch.float16, "layout": "strided"},
    "bfloat16": {"dtype": torch.bfloat16, "classes": 19},
    "float64": {"dtype": torch.float64, "max_detections": 1},
    "across-classes": {"across_classes": True, "columns": 4},
    "background-last": {"background_last": True, "columns": 16, **OTHER_DECODER},
    "ties": {"spread": 0.0, "max_detections": 300},
    "no-cap": {"rows": 989, "counts": (989,), "classes": 7, "score": 0.0, "iou": 0.1, "max_detections": 2000},
    "many-survivors": {"rows": 400, "counts": (400,), "score": -1.0, "iou": 0.9, "max_detections": 1200},
    # So few survive that a GPU's last block goes on alone, past two chunks.
    "few-survivors": {
        "rows": 700,
        "counts": (700,),
        "classes": 19,
        "score": 0.0,
        "iou": 0.0,
        "across_classes": True,
        "spread": 0.5,
    },
    "not-finite": {"edit": with_non_finite},
    "odd-counts": {"counts": (0, -3, 500)},
    "nothing-passes": {"score": 1.0},
    "no-rows": {"rows": 0},
}


def multiclass_nms(
    *, counts=(60, 25), rows=60, classes=5, columns=None, score=(0.3,), iou=0.3, dtype=torch.float32,
    edit=lambda tensor: tensor, **attributes,
):  # fmt: skip
    shape = len(counts), rows, columns or classes
    inputs = detections(counts=counts, rows=0, iou=iou)
    return {
        "class_boxes": edit(random_boxes(math.prod(shape), 200, 300, smallest=40).view(*shape, 4)).to(dtype),
        "class_scores": edit(torch.rand(len(counts), rows, classes)).to(dtype),
        "row_count": inputs["proposal_count"],
        "image_sizes": inputs["image_sizes"].view(-1, 2),
        "score_thresholds": torch.tensor(score),
        "iou_threshold": inputs["iou_threshold"],
        "max_detections": 30,
        "background": -1,
        "across_classes": False,
        "method": 0,
        "sigma": 0.5,
        "min_score": 1.0,
        "min_size": 0.0,
    } | attributes


MULTICLASS_NMS = {
    f"{method}-{name}": options | {"method": code}
    for code, method in ((2, "gaussian"), (1, "linear"), (0, "hard"))
    for name, options in {
        "default": {},
        "thresholds": {"score": (0.9, 0.1, 2.0, 0.6, 0.0), "background": 4, "columns": 4, "min_size": 30.0},
        "to-the-end": {"classes": 2, "max_detections": 130, "min_score": 0.01, "sigma": 0.1, "background": 0},
        "across-half": {"across_classes": True, "columns": 1, "dtype": torch.float16, "classes": 19},
        "many-classes": {"classes": 91, "score": (0.99,), "counts": (60,)},
        "ties": {"edit": lambda tensor: tensor.round(), "counts": (-3, 500)},
        "not-finite": {"edit": with_non_finite, "score": (-1.0,)},
        "no-rows": {"rows": 0},
    }.items()
}


def proposals(
    *, images=2, size=(96, 130), levels=(4, 8, 16), per_cell=3, dtype=torch.float32, layout="contiguous",
    edit=lambda tensor: tensor, spread=2.0, **attributes,
):  # fmt: skip
    shapes = [(math.ceil(size[0] / stride), math.ceil(size[1] / stride)) for stride in levels]
    maps = [torch.randn(images, per_cell, *shape) * spread for shape in shapes]
    maps += [torch.randn(images, 4 * per_cell, *shape) * 0.3 for shape in shapes]
    half_sizes = torch.cat([(1 + torch.arange(2 * per_cell).view(-1, 2) * 1.37 % 3) * stride for stride in levels])
    return {
        "images": torch.zeros(images, 1, *size),
        "image_sizes": torch.tensor(
            [[size[0] - 9 * i, size[1] - 31 * i] for i in range(images)], dtype=torch.int32
        ).view(-1, 2),
        "maps": [in_layout(edit(level).to(dtype), layout) for level in maps],
        "cell_anchors": torch.cat([-half_sizes, half_sizes], dim=1).flatten().tolist(),
        "strides": [],
        "top_per_level": 200,
        "max_proposals": 150,
        "score_threshold": 0.0,
        "iou_threshold": 0.7,
        "coder_weights": [1.0] * 4,
        **DECODER,
        "min_size": 0.001,
    } | attributes


PROPOSALS = {
    "default": {},
    "channels-last-half": {"layout": "channels_last", "dtype": torch.float16},
    "bfloat16": {"dtype": torch.bfloat16, "per_cell": 15, "levels": (32, 32)},
    "strided-float64": {"layout": "strided", "dtype": torch.float64, "images": 1},
    "given-strides": {"strides": [4, 8, 16], "score_threshold": 0.9, **OTHER_DECODER},
    "deep": {"images": 1, "levels": (2,), "top_per_level": 2500, "max_proposals": 2000, "iou_threshold": 0.5},
    "fewer-anchors-than-top": {"size": (20, 40), "top_per_level": 1000, "max_proposals": 1000},
    "ties": {"spread": 0.0, "images": 1},
    "saturated": {"spread": 60.0, "images": 1},
    "not-finite": {"edit": with_non_finite},
    "no-images": {"images": 0},
    "one": {"top_per_level": 1, "max_proposals": 1, "per_cell": 1},
}


def valid_rows(*, counts=(3, 0, 19), rows=19, dtype=torch.float32, layout="contiguous"):
    padded = in_layout(torch.randn(len(counts), rows, 4).to(dtype), layout)
    return {"padded": padded, "count": torch.tensor(counts, dtype=torch.int32)}


VALID_ROWS = {
    "default": {},
    "strided-half": {"layout": "strided", "dtype": torch.float16, "rows": 300, "counts": (299, 7)},
    "odd-counts": {"counts": (-1, 99)},
    "none-real": {"counts": (0, 0)},
    "no-rows": {"rows": 0},
}
