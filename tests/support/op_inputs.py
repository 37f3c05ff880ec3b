"""The cases: seeded calls of every op in the table, over dtypes, layouts and awkward sizes.

A case is a function that returns the op's arguments by name, in the schema's order.
"""

import functools
import math

import torch

from roihead._table import op_table

NAN, INF = math.nan, math.inf


def random_boxes(count, height, width, smallest=2.0, margin=0.0):
    """Log-uniform sizes, with centres up to `margin` of the image outside it."""
    size = smallest * (max(height, width) / smallest) ** torch.rand(count, 1) * (0.5 + torch.rand(count, 2))
    centre = (torch.rand(count, 2) * (1 + 2 * margin) - margin) * torch.tensor([width, height])
    return torch.cat([centre - size / 2, centre + size / 2], dim=1)


def laid_out(tensor, layout):
    """The same values in another layout."""
    if layout == "channels_last":
        return tensor.contiguous(memory_format=torch.channels_last)
    if layout == "strided":  # every other element of a transposed buffer
        return tensor.new_zeros(*tensor.shape[::-1], 2)[..., 1].permute(*reversed(range(tensor.dim()))).copy_(tensor)
    if layout == "offset":  # channels-last, but not aligned for vector loads
        return laid_out(torch.cat([tensor[:, :1], tensor], dim=1), "channels_last")[:, 1:]
    return tensor


def pool(
    *, boxes=19, images=2, channels=19, size=(90, 131), strides=(2, 4, 8), output=(7, 7), ratio=2, aligned=False,
    dtype=torch.float32, layout="contiguous", box_dtype=torch.float32, index_dtype=torch.int32,
):  # fmt: skip
    rois = some_boxes(boxes, size)
    shapes = [(images, channels, math.ceil(size[0] / stride), math.ceil(size[1] / stride)) for stride in strides]
    return {
        "boxes": rois.to(box_dtype),
        "image_index": torch.randint(max(images, 1), [len(rois)], dtype=index_dtype),
        "features": [laid_out(torch.randn(shape).to(dtype), layout) for shape in shapes],
        "output_height": output[0],
        "output_width": output[1],
        "scales": [1 / stride for stride in strides],
        "level_areas": [(12.0 * stride) ** 2 for stride in strides[:-1]],
        "sampling_ratio": ratio,
        "aligned": aligned,
    }


def pool_backward(**options):
    forward = pool(**options)
    first = forward["features"][0]
    grad = torch.randn(len(forward["boxes"]), first.size(1), forward["output_height"], forward["output_width"])
    grad = laid_out(grad.to(first.dtype), options.get("layout"))
    return {"boxes": forward.pop("boxes"), "image_index": forward.pop("image_index"), "pooled_grad": grad, **forward}


ODD_BOXES = [
    [NAN, 0, 9, 9], [0, 0, INF, 9], [-INF, 0, 9, INF], [40, 30, 10, 5], [7, 7, 7, 7], [-90, -90, -40, -40],
    [-300, -200, 400, 300], [0, 0, 131, 90], [130, 89, 140, 99], [3, 3, 3.001, 80], [-2, -2, 0, 0], [5, 60, 120, 20],
]  # fmt: skip

POOL = {
    **{
        f"{str(dtype)[6:]}-{layout}": {"dtype": dtype, "layout": layout, "channels": 40}
        for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64)
        for layout in ("contiguous", "channels_last")
    },
    "strided": {"layout": "strided", "box_dtype": torch.float64, "index_dtype": torch.int64},
    "offset": {"layout": "offset", "channels": 16, "box_dtype": torch.float16},
    "one-channel": {"channels": 1, "output": (1, 1), "ratio": 0},
    "many-channels": {"channels": 139, "boxes": 5, "size": (30, 41), "layout": "channels_last", "aligned": True},
    "many-boxes": {"boxes": 311, "channels": 3, "output": (2, 3), "ratio": 1, "size": (50, 70)},
    "adaptive": {"ratio": 0, "aligned": True, "output": (3, 5), "layout": "channels_last", "channels": 12},
    "long-runs": {
        "ratio": 0,
        "strides": (1,),
        "size": (150, 170),
        "output": (2, 1),
        "channels": 2,
        "boxes": 9,
        "images": 1,
    },
    "many-bins": {"output": (19, 71), "channels": 9, "boxes": 4},
    "odd-boxes": {"boxes": ODD_BOXES, "channels": 8},
    "odd-boxes-aligned": {"boxes": ODD_BOXES, "aligned": True, "ratio": 3, "layout": "channels_last", "channels": 8},
    "odd-boxes-adaptive": {"boxes": ODD_BOXES, "aligned": True, "ratio": 0, "strides": (2,), "channels": 2},
    "eight-levels": {"strides": (1, 1.5, 2, 3, 4, 6, 8, 200), "channels": 4},
    "no-boxes": {"boxes": 0},
}


def quantised_pool(dtype=torch.uint8, layout="contiguous", **options):
    given = pool(**options)
    levels = [
        (level.permute(0, 2, 3, 1) * 60).clamp(-128, 127) + 128 * (not dtype.is_signed) for level in given["features"]
    ]
    return given | {"features": [laid_out(level.to(dtype).contiguous(), layout) for level in levels]}


QUANTISED_POOL = {
    "uint8": {"channels": 80},
    "int8": {"channels": 71, "dtype": torch.int8},
    **{name: options for name, options in POOL.items() if "float" not in name},
}

DECODER = {"coder_means": [0.0] * 4, "max_log_scale": math.log(1000 / 16), "clamp_both_signs": False}
OTHER_DECODER = {"coder_means": [0.1, -0.2, 0.05, 0.0], "max_log_scale": 0.1, "clamp_both_signs": True, "min_size": 9.0}


def spoil(tensor):
    """Puts NaN and both infinities into about a hundredth of the elements."""
    picks = torch.randint(300, tensor.shape)
    return tensor.masked_fill(picks == 0, NAN).masked_fill(picks == 1, INF).masked_fill(picks == 2, -INF)


def detections(
    *, counts=(111, 40), rows=111, classes=5, columns=None, score=0.05, iou=0.5, dtype=torch.float32,
    layout="contiguous", edit=lambda tensor: tensor, spread=2.0, **attributes,
):  # fmt: skip
    images = len(counts)
    tensors = {
        "proposals": random_boxes(images * rows, 200, 300, smallest=20).view(images, rows, 4),
        "logits": (torch.randn(images, rows, classes) * spread).to(dtype),
        "deltas": torch.randn(images, rows, columns or 4 * classes).to(dtype),
    }
    proposals, logits, deltas = (laid_out(edit(tensor), layout) for tensor in tensors.values())
    return {
        "proposals": proposals,
        "proposal_count": torch.tensor(counts, dtype=torch.int32),
        "image_sizes": torch.tensor(
            [[200 - 30 * image, 300 - 50 * image] for image in range(images)], dtype=torch.int32
        ),
        "logits": logits,
        "deltas": deltas,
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
    "usual": {},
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
    "not-finite": {"edit": spoil},
    "odd-counts": {"counts": (0, -3, 500)},
    "nothing-passes": {"score": 1.0},
    "no-rows": {"rows": 0},
}


def multiclass_nms(
    *, counts=(60, 25), rows=60, classes=5, columns=None, score=(0.3,), iou=0.3, dtype=torch.float32,
    edit=lambda tensor: tensor, **attributes,
):  # fmt: skip
    shape = len(counts), rows, columns or classes
    given = detections(counts=counts, rows=0, iou=iou)
    return {
        "class_boxes": edit(random_boxes(math.prod(shape), 200, 300, smallest=40).view(*shape, 4)).to(dtype),
        "class_scores": edit(torch.rand(len(counts), rows, classes)).to(dtype),
        "row_count": given["proposal_count"],
        "image_sizes": given["image_sizes"].view(-1, 2),
        "score_thresholds": torch.tensor(score),
        "iou_threshold": given["iou_threshold"],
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
        "usual": {},
        "thresholds": {"score": (0.9, 0.1, 2.0, 0.6, 0.0), "background": 4, "columns": 4, "min_size": 30.0},
        "to-the-end": {"classes": 2, "max_detections": 130, "min_score": 0.01, "sigma": 0.1, "background": 0},
        "across-half": {"across_classes": True, "columns": 1, "dtype": torch.float16, "classes": 19},
        "many-classes": {"classes": 91, "score": (0.99,), "counts": (60,)},
        "ties": {"edit": lambda tensor: tensor.round(), "counts": (-3, 500)},
        "not-finite": {"edit": spoil, "score": (-1.0,)},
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
    halves = torch.cat([(1 + torch.arange(2 * per_cell).view(-1, 2) * 1.37 % 3) * stride for stride in levels])
    return {
        "images": torch.zeros(images, 1, *size),
        "image_sizes": torch.tensor(
            [[size[0] - 9 * i, size[1] - 31 * i] for i in range(images)], dtype=torch.int32
        ).view(-1, 2),
        "maps": [laid_out(edit(level).to(dtype), layout) for level in maps],
        "cell_anchors": torch.cat([-halves, halves], dim=1).flatten().tolist(),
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
    "usual": {},
    "channels-last-half": {"layout": "channels_last", "dtype": torch.float16},
    "bfloat16": {"dtype": torch.bfloat16, "per_cell": 15, "levels": (32, 32)},
    "strided-float64": {"layout": "strided", "dtype": torch.float64, "images": 1},
    "given-strides": {"strides": [4, 8, 16], "score_threshold": 0.9, **OTHER_DECODER},
    "deep": {"images": 1, "levels": (2,), "top_per_level": 2500, "max_proposals": 2000, "iou_threshold": 0.5},
    "fewer-anchors-than-top": {"size": (20, 40), "top_per_level": 1000, "max_proposals": 1000},
    "ties": {"spread": 0.0, "images": 1},
    "saturated": {"spread": 60.0, "images": 1},
    "not-finite": {"edit": spoil},
    "no-images": {"images": 0},
    "one": {"top_per_level": 1, "max_proposals": 1, "per_cell": 1},
}


def valid_rows(*, counts=(3, 0, 19), rows=19, dtype=torch.float32, layout="contiguous"):
    padded = laid_out(torch.randn(len(counts), rows, 4).to(dtype), layout)
    return {"padded": padded, "count": torch.tensor(counts, dtype=torch.int32)}


VALID_ROWS = {
    "usual": {},
    "strided-half": {"layout": "strided", "dtype": torch.float16, "rows": 300, "counts": (299, 7)},
    "odd-counts": {"counts": (-1, 99)},
    "none-real": {"counts": (0, 0)},
    "no-rows": {"rows": 0},
}


def match_boxes(
    *, counts=(5, 0, 19), rows=111, keep_best=False, ious=(0.5, 0.5), edit=lambda tensor: tensor, dtype=torch.float32
):
    images, most = len(counts), max(counts)
    # Whole pixels, so that overlaps tie.
    boxes, objects = (random_boxes(images * n, 40, 50, smallest=8).round().view(images, n, 4) for n in (rows, most))
    return {
        "boxes": edit(boxes).to(dtype),
        "gt_boxes": edit(objects),
        "gt_count": torch.tensor(counts),
        "foreground_iou": ious[0],
        "background_iou": ious[1],
        "keep_best": keep_best,
    }


MATCH_BOXES = {
    "usual": {},
    "rpn": {"keep_best": True, "ious": (0.7, 0.3), "rows": 4321, "counts": (7, 3), "dtype": torch.float16},
    "unreached-objects": {"keep_best": True, "rows": 2},
    "not-finite": {"edit": spoil, "keep_best": True, "counts": (60, -2)},
    "no-objects": {"counts": (0,), "keep_best": True},
    "no-rows": {"rows": 0, "keep_best": True},
}


def match_regions(*, share=0.5, **options):
    boxes, regions, count, *_ = match_boxes(**options).values()
    return {"boxes": boxes, "regions": regions, "region_count": count, "share": share}


MATCH_REGIONS = {
    "usual": {},
    "any-share": {"share": 0.0, "dtype": torch.float16},
    "not-finite": {"edit": spoil, "counts": (60, -2)},
    "no-regions": {"counts": (0,)},
}


def sample_boxes(*, rows=111, samples=32, most_foreground=8, objects=1, edit=lambda tensor: tensor, dtype=torch.int32):
    match = torch.randint(-2, objects, (2, rows), dtype=dtype)
    return {
        "match": match,
        "priority": edit(torch.rand(2, rows)),
        "samples": samples,
        "most_foreground": most_foreground,
    }


SAMPLE_BOXES = {
    "usual": {},
    "padding": {"samples": 100, "objects": 9, "dtype": torch.int64, "edit": torch.Tensor.half},
    "rpn": {"rows": 9876, "samples": 256, "most_foreground": 128},
    "rising": {"rows": 989, "edit": lambda tensor: tensor.sort().values, "most_foreground": 0},
    "ties": {"edit": torch.Tensor.round, "most_foreground": 40},
    "everything": {"samples": 10**7, "most_foreground": 10**6, "edit": spoil, "rows": 400},
    "no-foreground": {"objects": 0},
    "no-rows": {"rows": 0},
}


def encode_boxes(*, boxes=19, dtype=torch.float32, means=(0.0,) * 4):
    references = some_boxes(boxes, (90, 131)).to(dtype)
    given = {"references": references, "boxes": random_boxes(len(references), 90, 131)}
    return given | {"coder_weights": [10.0, 9.0, 5.0, 4.0], "coder_means": list(means)}


ENCODE_BOXES = {
    "usual": {},
    "half": {"dtype": torch.float16, "boxes": 989, "means": (0.1, -0.2, 0.05, 0.3)},
    "odd-boxes": {"boxes": ODD_BOXES},
    "no-boxes": {"boxes": 0},
}


def some_boxes(boxes, size):
    return random_boxes(boxes, *size, margin=0.2) if isinstance(boxes, int) else torch.tensor(boxes)


def mask_targets(*, boxes=11, size=(90, 131), output=(28, 28), aligned=False, dtype=torch.uint8, layout="contiguous"):
    rois = some_boxes(boxes, size)
    masks = laid_out((torch.randint(3, (3, *size)) * 127).to(dtype), layout)
    return {
        "boxes": rois,
        "mask_index": torch.randint(3, [len(rois)]),
        "masks": masks,
        "output_height": output[0],
        "output_width": output[1],
        "aligned": aligned,
    }


MASK_TARGETS = {
    "usual": {},
    "bool-strided": {"dtype": torch.bool, "layout": "strided", "aligned": True, "output": (3, 19)},
    "odd-boxes": {"boxes": ODD_BOXES, "output": (4, 4)},
    "odd-boxes-aligned": {"boxes": ODD_BOXES, "output": (1, 2), "aligned": True},
    "no-boxes": {"boxes": 0},
}


def paste(*, boxes=9, size=(90, 131), cells=(28, 28), aligned=False, dtype=torch.float32):
    rois = some_boxes(boxes, size)
    return {
        "masks": torch.rand(len(rois), *cells).to(dtype),
        "boxes": rois,
        "canvas": torch.zeros(0, *size),
        "aligned": aligned,
    }


PASTE = {
    "usual": {},
    "aligned": {"aligned": True, "cells": (7, 19), "dtype": torch.float16},
    "tall": {"size": (600, 19), "boxes": 2, "cells": (1, 1), "dtype": torch.float64},
    "odd-boxes": {"boxes": ODD_BOXES, "cells": (5, 5)},
    "odd-boxes-aligned": {"boxes": ODD_BOXES, "cells": (5, 5), "aligned": True},
    "no-boxes": {"boxes": 0},
}


def paste_windows(**options):
    given = paste(**options)
    corners = torch.randint(40, (len(given["boxes"]), 2), dtype=torch.int32)
    return {name: given[name] for name in ("masks", "boxes", "canvas")} | {
        "corners": corners,
        "aligned": given["aligned"],
        "threshold": 0.4,
    }


def resize_frames(*, shape=(2, 37, 53, 3), dtype=torch.uint8, view=lambda frames: frames, **attributes):
    white = {torch.uint8: 255.0, torch.uint16: 65535.0}.get(dtype, 1.0)
    rule = {"min_size": 24, "max_size": 40, "rounding": 0, "height": 0, "width": 0}
    padding = {"size_multiple": 8, "least_height": 0, "least_width": 0}
    frames = view((torch.rand(shape) * white).to(dtype))
    return {"frames": frames, **rule, **padding, "filter": 0, "bgr": False, "white": white} | attributes


def stretched(height, width):
    return {"min_size": 0, "height": height, "width": width}


def planar(frames):
    return frames.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)


RESIZE_FRAMES = {
    f"{filter}-{name}": options | {"filter": code}
    for code, filter in enumerate(("bilinear", "pillow", "opencv"))
    for name, options in {
        "usual": {},
        "enlarged-bgr": {"min_size": 70, "max_size": 99, "rounding": 1, "bgr": True, "shape": (1, 19, 11, 3)},
        "shrunk": {**stretched(3, 2), "least_height": 9, "least_width": 33, "shape": (1, 97, 61, 1)},
        "uint16": {"dtype": torch.uint16, "rounding": 2, "shape": (1, 53, 19, 5), "bgr": True, "size_multiple": 1},
        "planar-floats": {"dtype": torch.float32, "view": planar, **stretched(67, 17)},
        "half-same-size": {"dtype": torch.float16, **stretched(5, 19), "shape": (1, 5, 19, 2)},
        "without-alpha": {"shape": (1, 20, 30, 4), "view": lambda frames: frames[..., :3], "white": 300.0},
        "many-channels": {"shape": (1, 9, 1, 11)},
        "no-frames": {"shape": (0, 5, 7, 3)},
    }.items()
}


def keypoints(
    *, boxes=6, kinds=3, cells=(14, 14), softmax_score=False, dtype=torch.float32, scale=1.0, layout="contiguous"
):
    rois = some_boxes(boxes, (90, 131))
    heatmaps = laid_out((torch.randn(len(rois), kinds, *cells) * scale).to(dtype), layout)
    return {"heatmaps": heatmaps, "boxes": rois, "softmax_score": softmax_score}


KEYPOINTS = {
    "usual": {},
    "full-size": {"cells": (56, 56), "boxes": 3, "softmax_score": True, "layout": "channels_last"},
    "half": {"cells": (5, 19), "dtype": torch.float16},
    "ties": {"scale": 0.0, "cells": (4, 4), "boxes": 2},
    "odd-boxes": {"boxes": ODD_BOXES, "cells": (6, 7), "kinds": 2, "softmax_score": True},
    "no-boxes": {"boxes": 0},
}


def turned(boxes, unit=1.0):
    """Upright boxes as rotated ones, at random angles."""
    angles = (torch.rand(len(boxes), 1) * 8 - 4) * unit
    return torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2], angles], dim=1)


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


def sampled(
    op,
    *,
    boxes=7,
    channels=11,
    size=(44, 60),
    output=(3, 2),
    dtype=torch.float32,
    layout="contiguous",
    backward=False,
    edit=lambda offsets: offsets,
    **given,
):
    regions = some_boxes(boxes, size) * (1 if isinstance(boxes, int) else 0.4)
    if op == "roi_align_rotated":
        regions = turned(regions, 57 if given.get("degrees") else 1)
    elif op == "affine_crop":
        regions = (torch.randn(len(regions), 2, 3) + regions.sum(1)[:, None, None] * 0) * 0.7
    bins = output[0] * output[1] if op.startswith("ps_") else 1
    features = laid_out(torch.randn(2, channels * bins, size[0] // 2, size[1] // 2).to(dtype), layout)
    grad = {"pooled_grad": laid_out(torch.randn(len(regions), channels, *output).to(dtype), layout)} if backward else {}
    offsets = {"offsets": edit(torch.randn(len(regions), 2, *output))} if op == "deform_roi_pool" else {}
    usual = {"output_height": output[0], "output_width": output[1], "spatial_scale": 0.5, "sampling_ratio": 2}
    usual["gamma"] = 0.25
    attributes = {name: (usual | given).get(name, False) for name in SAMPLING_ATTRIBUTES[op]}
    first = "theta" if op == "affine_crop" else "boxes"
    return {
        first: regions,
        "image_index": torch.randint(2, [len(regions)], dtype=torch.int32),
        **offsets,
        **grad,
        "features": features,
        **attributes,
    }


def grid_backward(op, **options):
    """With a small incoming gradient, so that sums of hundreds of slopes come out near 1, as the tolerances assume."""
    given = sampled(op, backward=True, **options)
    given["pooled_grad"] /= 64
    return given


SAMPLING_ATTRIBUTES = {
    op.name: [attribute.name for attribute in op.attributes]
    for op in op_table().values()
    if op.deployable and op.input(1).name == "image_index" and not op.inputs[-1].is_list
}
# The ops whose grid a gradient can move, and the input that it reaches.
MOVING = {"affine_crop": "theta", "deform_roi_pool": "offsets", "prroi_pool": "boxes"}
FLAGS = {"aligned": True, "align_corners": True, "takes_max": True, "degrees": True, "clockwise": True}
SAMPLING = {
    "usual": {},
    "channels-last-flags": {"layout": "channels_last", "channels": 37, "sampling_ratio": 0, **FLAGS},
    "float16": {"dtype": torch.float16, "layout": "strided", "sampling_ratio": 1, "degrees": True},
    "bfloat16": {"dtype": torch.bfloat16, "channels": 1, "output": (1, 1), "clockwise": True},
    "float64": {"dtype": torch.float64, "channels": 19, "takes_max": True},
    "many-bins": {"output": (9, 8), "channels": 2, "boxes": 2, "size": (12, 40)},
    "odd-boxes": {"boxes": ODD_BOXES, "channels": 2, "sampling_ratio": 0},
    "odd-boxes-flags": {"boxes": ODD_BOXES, "channels": 2, "sampling_ratio": 0, "output": (2, 2), **FLAGS},
    "no-boxes": {"boxes": 0},
}
OF_OFFSETS = {"odd-offsets": {"boxes": 40, "channels": 1, "edit": lambda offsets: spoil(offsets**3), "gamma": -0.5}}


def sampling_cases(op):
    """With those of its backward passes."""
    options = SAMPLING | (OF_OFFSETS if op == "deform_roi_pool" else {})
    makers = {op: functools.partial(sampled, op), f"{op}_backward": functools.partial(sampled, op, backward=True)}
    if op in MOVING:
        makers[f"{op}_{MOVING[op]}_backward"] = functools.partial(grid_backward, op)
    return {name: (make, options) for name, make in makers.items()}


def deform_columns(
    *, images=2, channels=6, size=(7, 9), kernel=(3, 3), stride=(1, 1), padding=(1, 1), dilation=(1, 1), groups=1,
    modulated=True, dtype=torch.float32, offset_dtype=torch.float32, layout="contiguous", edit=lambda tensor: tensor,
    backward=False,
):  # fmt: skip
    sides = zip(size, kernel, stride, padding, dilation, strict=True)
    output, taps = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in sides], math.prod(kernel)
    pairs, masks = (torch.randn(images, count * groups * taps, *output) for count in (2, int(modulated)))
    tensors = {"offsets": torch.cat([edit(pairs * 2), masks], dim=1).to(offset_dtype)}
    if backward:
        tensors["columns_grad"] = torch.randn(images, channels * taps, *output).to(dtype)
    tensors["features"] = torch.randn(images, channels, *size).to(dtype)
    names = [attribute.name for attribute in op_table()["deform_columns"].attributes]
    attributes = dict(zip(names, [*kernel, *stride, *padding, *dilation, modulated], strict=True))
    return {name: laid_out(tensor, layout) for name, tensor in tensors.items()} | attributes


DEFORM_COLUMNS = {
    "usual": {},
    "channels-last": {"layout": "channels_last", "channels": 74, "groups": 2, "size": (4, 19), "images": 1},
    "few-taps": {"layout": "channels_last", "channels": 70, "kernel": (1, 2), "size": (2, 3), "dtype": torch.float16},
    "uneven": {"kernel": (2, 5), "stride": (2, 3), "padding": (0, 4), "dilation": (3, 2), "modulated": False},
    "long-runs": {"size": (17, 19), "channels": 9, "images": 1, "dtype": torch.bfloat16, "offset_dtype": torch.float16},
    "float64": {"dtype": torch.float64, "layout": "strided", "groups": 6, "kernel": (1, 1), "images": 1},
    "whole-pixels": {"edit": torch.Tensor.round, "channels": 1},
    "not-finite": {"edit": lambda offsets: spoil(offsets**5), "channels": 1},
    "no-images": {"images": 0},
}


def nms(op, *, boxes=111, threshold=0.5, dtype=torch.float32, edit=lambda tensor: tensor, spread=1.0, degrees=False):
    rois = random_boxes(boxes, 60, 80, smallest=15)
    rois = turned(rois, 57 if degrees else 1) if op == "nms_rotated" else rois
    given = {"boxes": edit(rois).to(dtype), "scores": edit(torch.randn(boxes) * spread).to(dtype)}
    given |= {} if op == "nms" else {"groups": torch.randint(-1, 2, [boxes], dtype=torch.int32)}
    return (
        given
        | {"iou_threshold": threshold}
        | ({"degrees": degrees, "clockwise": not degrees} if op == "nms_rotated" else {})
    )


NMS = {
    "usual": {},
    "half": {"dtype": torch.float16, "degrees": True, "boxes": 19, "threshold": 0.25},
    "many": {"boxes": 1200, "threshold": 0.05},
    "ties": {"spread": 0.0, "boxes": 40},
    "not-finite": {"edit": spoil, "boxes": 200, "threshold": 0.1},
    "no-boxes": {"boxes": 0},
}


def box_iou_rotated(*, counts=(19, 11), degrees=False, edit=lambda tensor: tensor, dtype=torch.float32):
    first, second = (edit(turned(random_boxes(n, 60, 80, smallest=9), 57 if degrees else 1)).to(dtype) for n in counts)
    return {"boxes1": first, "boxes2": second, "degrees": degrees, "clockwise": not degrees}


ROTATED_IOU = {
    "usual": {},
    "half": {"dtype": torch.float16, "degrees": True},
    "not-finite": {"edit": spoil, "counts": (150, 9)},
    "no-boxes": {"counts": (3, 0)},
}

CASES = {
    **{name: cases for op in SAMPLING_ATTRIBUTES for name, cases in sampling_cases(op).items()},
    "deform_columns": (deform_columns, DEFORM_COLUMNS),
    "deform_columns_backward": (functools.partial(deform_columns, backward=True), DEFORM_COLUMNS),
    "deform_columns_offsets_backward": (functools.partial(deform_columns, backward=True), DEFORM_COLUMNS),
    **{op: (functools.partial(nms, op), NMS) for op in ("nms", "batched_nms", "nms_rotated")},
    "box_iou_rotated": (box_iou_rotated, ROTATED_IOU),
    "match_boxes": (match_boxes, MATCH_BOXES),
    "match_regions": (match_regions, MATCH_REGIONS),
    "sample_boxes": (sample_boxes, SAMPLE_BOXES),
    "encode_boxes": (encode_boxes, ENCODE_BOXES),
    "multiclass_nms": (multiclass_nms, MULTICLASS_NMS),
    "mask_targets": (mask_targets, MASK_TARGETS),
    "paste_masks": (paste, PASTE),
    "paste_binary_masks": (lambda **options: paste(**options) | {"threshold": 0.4}, PASTE),
    "paste_mask_windows": (paste_windows, PASTE),
    "resize_frames": (resize_frames, RESIZE_FRAMES),
    "keypoints": (keypoints, KEYPOINTS),
    "pyramid_roi_align": (pool, POOL),
    "pyramid_roi_align_backward": (pool_backward, POOL),
    "oriented_roi_align": (functools.partial(oriented_pool, pool), ORIENTED_POOL),
    "oriented_roi_align_backward": (functools.partial(oriented_pool, pool_backward), ORIENTED_POOL),
    "quantised_roi_align": (quantised_pool, QUANTISED_POOL),
    "oriented_detections": (oriented_detections, ORIENTED_DETECTIONS),
    "oriented_proposals": (oriented_proposals, ORIENTED_PROPOSALS),
    "match_oriented": (match_oriented, MATCH_ORIENTED),
    "detections": (detections, DETECTIONS),
    "proposals": (proposals, PROPOSALS),
    "valid_rows": (valid_rows, VALID_ROWS),
}

# For each deployable op: calls with the same attributes, of which the first has the largest shapes.
CHANGING_SHAPES = {
    **{
        op: [{"boxes": 3, "channels": 3, **FLAGS}, {"boxes": 1, "channels": 3, "size": (9, 14), **FLAGS}]
        for op in SAMPLING_ATTRIBUTES
    },
    **{op: [{"boxes": 30}, {"boxes": 3}, {"boxes": 0}] for op in ("nms", "batched_nms", "nms_rotated")},
    "deform_columns": [
        {"channels": 4, "groups": 2, "kernel": (3, 2), "stride": (1, 2), "dilation": (2, 1), **shapes}
        for shapes in ({"size": (5, 6)}, {"images": 1, "size": (4, 3)})
    ],
    "box_iou_rotated": [{}, {"counts": (1, 2)}],
    "pyramid_roi_align": [
        {"boxes": 5, "channels": 12, "output": (2, 3)},
        {"boxes": 2, "channels": 12, "output": (2, 3), "images": 1, "size": (31, 50)},
        {"boxes": 0, "channels": 12, "output": (2, 3)},
    ],
    "detections": [
        OTHER_DECODER | {"rows": rows, "counts": counts} for rows, counts in [(40, (40, 9)), (7, (5,)), (0, (0,))]
    ],
    "multiclass_nms": [
        {"method": 2, "background": 0, "rows": rows, "counts": counts}
        for rows, counts in [(40, (40, 9)), (7, (5,)), (0, (0,))]
    ],
    "proposals": [{"strides": [4, 8, 16]}, {"strides": [4, 8, 16], "images": 1, "size": (30, 33)}],
    "paste_masks": [{"aligned": True}, {"aligned": True, "boxes": 2, "size": (19, 40)}, {"aligned": True, "boxes": 0}],
    "paste_binary_masks": [{}, {"boxes": 2, "size": (19, 40)}],
    "keypoints": [{"softmax_score": True}, {"softmax_score": True, "boxes": 1, "cells": (4, 5)}],
    "resize_frames": [
        {"filter": 1, "rounding": 2, "bgr": True, "shape": shape}
        for shape in [(2, 60, 60, 3), (1, 7, 60, 3), (1, 9, 5, 3)]
    ],
    "valid_rows": [{}, {"counts": (2,), "rows": 3}, {"rows": 0}],
}
CHANGING_SHAPES |= {
    "oriented_roi_align": CHANGING_SHAPES["pyramid_roi_align"],
    "quantised_roi_align": [shapes | {"dtype": torch.int8} for shapes in CHANGING_SHAPES["pyramid_roi_align"]],
    "oriented_detections": [{}, {"rows": 7, "counts": (5,)}, {"rows": 0, "counts": (0,)}],
    "oriented_proposals": [shapes | {"angles": [-30.0, 0.0, 30.0]} for shapes in CHANGING_SHAPES["proposals"]],
}
