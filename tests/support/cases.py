"""Seeded calls of every op in the table. Each runtime's tests run them, and compare with the twin.

A case is a function that returns the op's arguments by name, in the schema's order.
"""

import functools
import math
import zlib

import pytest
import torch

from roihead import reference
from roihead._table import op_table
from roihead.ops._library import dtype_name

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
    rois = random_boxes(boxes, *size, margin=0.2) if isinstance(boxes, int) else torch.tensor(boxes)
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
    "not-finite": {"edit": spoil},
    "odd-counts": {"counts": (0, -3, 500)},
    "nothing-passes": {"score": 1.0},
    "no-rows": {"rows": 0},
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
        "image_sizes": torch.tensor([[size[0] - 9 * i, size[1] - 31 * i] for i in range(images)], dtype=torch.int32),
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

CASES = {
    "pyramid_roi_align": (pool, POOL),
    "pyramid_roi_align_backward": (pool_backward, POOL),
    "detections": (detections, DETECTIONS),
    "proposals": (proposals, PROPOSALS),
    "valid_rows": (valid_rows, VALID_ROWS),
}

# For each deployable op: calls with the same attributes, of which the first has the largest shapes.
CHANGING_SHAPES = {
    "pyramid_roi_align": [
        {"boxes": 5, "channels": 12, "output": (2, 3)},
        {"boxes": 2, "channels": 12, "output": (2, 3), "images": 1, "size": (31, 50)},
        {"boxes": 0, "channels": 12, "output": (2, 3)},
    ],
    "detections": [
        OTHER_DECODER | {"rows": rows, "counts": counts} for rows, counts in [(40, (40, 9)), (7, (5,)), (0, (0,))]
    ],
    "proposals": [{"strides": [4, 8, 16]}, {"strides": [4, 8, 16], "images": 1, "size": (30, 33)}],
    "valid_rows": [{}, {"counts": (2,), "rows": 3}, {"rows": 0}],
}


def arguments(op, case=None):
    """The arguments of one of an op's cases, by default its first."""
    make, options = CASES[op]
    case = case or next(iter(options))
    torch.manual_seed(zlib.crc32(case.encode()))
    return make(**options[case])


def each_op(deployable=False):
    return pytest.mark.parametrize("op", [op.name for op in op_table().values() if op.deployable or not deployable])


def each_case(deployable=False):
    """Parametrises over the table, so that an op without cases fails at collection."""
    ops = [op.name for op in op_table().values() if op.deployable or not deployable]
    return pytest.mark.parametrize(("op", "case"), [(op, case) for op in ops for case in CASES[op][1]])


def map_tensors(function, given):
    def convert(value):
        if isinstance(value, list):
            return [convert(item) for item in value]
        return function(value) if isinstance(value, torch.Tensor) else value

    return {name: convert(value) for name, value in given.items()}


def tensors_of(op, given):
    return split(op, given)[0]


def as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def move(tensor, device):
    """Keeps the strides and the offset, which `to` would tidy."""
    if tensor.device == device:
        return tensor
    storage = tensor.new_empty(0).set_(tensor.untyped_storage()).to(device)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def schema_arguments(op, given, device, channels_last=False):
    extra = [channels_last] if op_table()[op].offers_channels_last else []
    return (*map_tensors(functools.partial(move, device=device), given).values(), *extra)


def run(op, given, device, channels_last=False):
    """Calls the op in torch on `device`. Returns a list of its outputs, on the CPU."""
    outputs = getattr(torch.ops.roihead, op)(*schema_arguments(op, given, device, channels_last))
    return [output.cpu() for output in as_list(outputs)]


def twin(op, given, on_gpu=False):
    if op.endswith("_backward"):
        given = dict(given)
        grad = given.pop("pooled_grad")
        given["features"] = [level.detach().requires_grad_() for level in given["features"]]
        return list(torch.autograd.grad(twin(op.removesuffix("_backward"), given), given["features"], grad))
    bounded = any(dimension.bound for port in op_table()[op].outputs for dimension in port.shape)
    return as_list(getattr(reference, op)(**given, **({"all_rows": on_gpu} if bounded else {})))


# As (rtol, atol). The half types may differ by a unit in the last place.
TOLERANCES = {
    torch.float16: (1e-3, 1e-4),
    torch.bfloat16: (8e-3, 1e-4),
    torch.float32: (1e-5, 5e-5),
    torch.float64: (0, 1e-11),
}


def assert_agree(actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        rtol, atol = TOLERANCES.get(theirs.dtype, (0, 0))
        torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol)


def as_deployed(op, given, features=(torch.float16, torch.float32, torch.float64)):
    """The case with the dtypes that ONNX and TensorRT take. Features of a dtype not listed become float32."""
    given = dict(given)
    for port in op_table()[op].inputs:

        def cast(tensor, port=port):
            own = dtype_name(tensor.dtype if tensor.dtype in features else torch.float32)
            return tensor.to(getattr(torch, port.deployed_dtype(own)))

        given |= map_tensors(cast, {port.name: given[port.name]})
    return given


def split(op, given):
    """The op's tensors, with a list's spread out, and its attributes' values."""
    return op_table()[op].split(list(given.values()))
