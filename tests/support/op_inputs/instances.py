"""The cases of masks, keypoints and frames."""

import torch

from .tensors import ODD_BOXES, in_layout, make_boxes


def mask_targets(*, boxes=11, size=(90, 131), output=(28, 28), aligned=False, dtype=torch.uint8, layout="contiguous"):
    rois = make_boxes(boxes, size)
    masks = in_layout((torch.randint(3, (3, *size)) * 127).to(dtype), layout)
    return {
        "boxes": rois,
        "mask_index": torch.randint(3, [len(rois)]),
        "masks": masks,
        "output_height": output[0],
        "output_width": output[1],
        "aligned": aligned,
    }


MASK_TARGETS = {
    "default": {},
    "bool-strided": {"dtype": torch.bool, "layout": "strided", "aligned": True, "output": (3, 19)},
    "odd-boxes": {"boxes": ODD_BOXES, "output": (4, 4)},
    "odd-boxes-aligned": {"boxes": ODD_BOXES, "output": (1, 2), "aligned": True},
    "no-boxes": {"boxes": 0},
}


def paste(*, boxes=9, size=(90, 131), cells=(28, 28), aligned=False, dtype=torch.float32):
    rois = make_boxes(boxes, size)
    return {
        "masks": torch.rand(len(rois), *cells).to(dtype),
        "boxes": rois,
        "canvas": torch.zeros(0, *size),
        "aligned": aligned,
    }


PASTE = {
    "default": {},
    "aligned": {"aligned": True, "cells": (7, 19), "dtype": torch.float16},
    "tall": {"size": (600, 19), "boxes": 2, "cells": (1, 1), "dtype": torch.float64},
    "odd-boxes": {"boxes": ODD_BOXES, "cells": (5, 5)},
    "odd-boxes-aligned": {"boxes": ODD_BOXES, "cells": (5, 5), "aligned": True},
    "no-boxes": {"boxes": 0},
}


def paste_windows(**options):
    inputs = paste(**options)
    corners = torch.randint(40, (len(inputs["boxes"]), 2), dtype=torch.int32)
    return {name: inputs[name] for name in ("masks", "boxes", "canvas")} | {
        "corners": corners,
        "aligned": inputs["aligned"],
        "threshold": 0.4,
    }


def resize_frames(*, shape=(2, 37, 53, 3), dtype=torch.uint8, view=lambda frames: frames, **attributes):
    white = {torch.uint8: 255.0, torch.uint16: 65535.0}.get(dtype, 1.0)
    resizing = {"min_size": 24, "max_size": 40, "rounding": 0, "height": 0, "width": 0}
    padding = {"size_multiple": 8, "least_height": 0, "least_width": 0}
    frames = view((torch.rand(shape) * white).to(dtype))
    return {"frames": frames, **resizing, **padding, "filter": 0, "bgr": False, "white": white} | attributes


def stretched(height, width):
    return {"min_size": 0, "height": height, "width": width}


def planar(frames):
    return frames.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)


RESIZE_FRAMES = {
    f"{filter}-{name}": options | {"filter": code}
    for code, filter in enumerate(("bilinear", "pillow", "opencv"))
    for name, options in {
        "default": {},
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
    *,
    boxes=6,
    num_keypoints=3,
    cells=(14, 14),
    softmax_score=False,
    dtype=torch.float32,
    scale=1.0,
    layout="contiguous",
):
    rois = make_boxes(boxes, (90, 131))
    heatmaps = in_layout((torch.randn(len(rois), num_keypoints, *cells) * scale).to(dtype), layout)
    return {"heatmaps": heatmaps, "boxes": rois, "softmax_score": softmax_score}


KEYPOINTS = {
    "default": {},
    "full-size": {"cells": (56, 56), "boxes": 3, "softmax_score": True, "layout": "channels_last"},
    "half": {"cells": (5, 19), "dtype": torch.float16},
    "ties": {"scale": 0.0, "cells": (4, 4), "boxes": 2},
    "odd-boxes": {"boxes": ODD_BOXES, "cells": (6, 7), "num_keypoints": 2, "softmax_score": True},
    "no-boxes": {"boxes": 0},
}
