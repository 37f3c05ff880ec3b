"""The cases of the ops that sample one map."""

import functools
import math

import torch

from roihead._table import op_table

from .tensors import ODD_BOXES, laid_out, some_boxes, spoil, turned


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
