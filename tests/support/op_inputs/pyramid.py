"""The cases of pooling from a pyramid."""

import math

import torch

from .tensors import ODD_BOXES, in_layout, make_boxes


def pool(
    *, boxes=19, images=2, channels=19, size=(90, 131), strides=(2, 4, 8), output=(7, 7), ratio=2, aligned=False,
    dtype=torch.float32, layout="contiguous", box_dtype=torch.float32, index_dtype=torch.int32,
):  # fmt: skip
    rois = make_boxes(boxes, size)
    shapes = [(images, channels, math.ceil(size[0] / stride), math.ceil(size[1] / stride)) for stride in strides]
    return {
        "boxes": rois.to(box_dtype),
        "image_index": torch.randint(max(images, 1), [len(rois)], dtype=index_dtype),
        "features": [in_layout(torch.randn(shape).to(dtype), layout) for shape in shapes],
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
    grad = in_layout(grad.to(first.dtype), options.get("layout"))
    return {"boxes": forward.pop("boxes"), "image_index": forward.pop("image_index"), "pooled_grad": grad, **forward}


POOL = {
    **{
        f"{dtype}-{layout}": {"dtype": getattr(torch, dtype), "layout": layout, "channels": 40}
        for dtype in ("float32", "float16", "bfloat16", "float64")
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
    inputs = pool(**options)
    zero_point = 0 if dtype.is_signed else 128
    levels = [(level.permute(0, 2, 3, 1) * 60).clamp(-128, 127) + zero_point for level in inputs["features"]]
    return inputs | {"features": [in_layout(level.to(dtype).contiguous(), layout) for level in levels]}


QUANTISED_POOL = {
    "uint8": {"channels": 80},
    "int8": {"channels": 71, "dtype": torch.int8},
    **{name: options for name, options in POOL.items() if "float" not in name},
}
