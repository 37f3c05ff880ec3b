"""What detectron2's two kinds of config, and its live models, have in common."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...detector import Transform
from ...head import IoULoss, Sampler, SigmoidClassifier, SmoothL1Loss
from ...head.box.oriented import OrientedCoder
from ...head.box.predictors import ClassAndBox
from ...head.layers import ChannelNorm, FixedBatchNorm, Norm
from ...ops import PyramidRoIAlign
from ...ops.oriented import MAX_ANGLES
from ...ops.presets import DETECTRON2
from ...ops.proposals import MAX_CELL_ANCHORS
from ..description import BoxStage, Part
from ..parts import transform
from ..settings import Settings, four

Maps = Mapping[str, int]  # the strides of a backbone's maps, by name and in its order

NORMS: dict[str, Norm | None] = {
    "": None,
    "FrozenBN": lambda width, **_: FixedBatchNorm(width).requires_grad_(False),
    "GN": functools.partial(nn.GroupNorm, 32),
    "LN": functools.partial(ChannelNorm, eps=1e-6),
    **dict.fromkeys(["BN", "SyncBN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N"], nn.BatchNorm2d),
}
_BOX_LOSSES = ["smooth_l1", "giou", "diou", "ciou"]


def test_sizes(config: Settings) -> tuple[int, int]:
    return config.whole("INPUT.MIN_SIZE_TEST", 800, 0), config.whole("INPUT.MAX_SIZE_TEST", 1333, most=1 << 63)


def resizing(
    sizes: tuple[int, int], mean: Sequence[float], std: Sequence[float], order: str, multiple: int, square: int = 0
) -> Transform:
    """Padding to a multiple of the side of a `square` gives that square, for any image that fits it."""
    limits: dict[str, Any] = {"min_size": sizes[:1], "max_size": min(sizes[1], square or sizes[1])}
    limits |= {"size_multiple": square or multiple, "rounding": "detectron2", "filter": "pillow"}
    return transform(mean, std, order == "BGR", **limits)


def statistics(model: Settings, key: Callable[[str], str], order: str) -> tuple[list[float], list[float]]:
    """`key` puts a key into the config's case."""
    count = 1 if order == "L" else 3
    mean = model.reals(key("pixel_mean"), [103.53, 116.28, 123.675], count, -math.inf)
    return mean, model.reals(key("pixel_std"), [1, 1, 1], count)


def levels(section: Settings, key: str, maps: Maps | None) -> tuple[list[int], list[int]]:
    """The places of the maps that `key` lists, and their strides. There are no `maps` if the backbone was refused."""
    chosen, names = section.raw(key, ["res4"]), list(maps or ())
    if maps is None:
        return list(range(len(chosen))), [4 << level for level in range(len(chosen))]
    if chosen not in [names[start:end] for end in range(1, len(names) + 1) for start in range(end)]:
        section.refuse(key, f"it must be a run of neighbours from {names}")
    return [names.index(name) for name in chosen], [maps[name] for name in chosen]


def _per_level(anchors: Settings, key: str, default: list[float], count: int) -> list[list[float]]:
    """One list serves every level, with or without a list around it."""
    given = anchors.raw(key, default)
    if not (isinstance(given, list) and given and isinstance(given[0], list)):
        return [anchors.reals(key, default)] * count
    if len(given) not in (1, count):
        anchors.refuse(key, f"it must hold one list, or one for each of the {count} levels")
    return [anchors.reals(f"{key}.{level % len(given)}") for level in range(count)]


def cell_anchors(anchors: Settings, key: Callable[[str], str], count: int) -> list[Tensor]:
    """Around 0, for each of `count` levels."""
    sizes = _per_level(anchors, key("sizes"), [32, 64, 128, 256, 512], count)
    cells = []
    for own, ratios in zip(sizes, _per_level(anchors, key("aspect_ratios"), [0.5, 1, 2], count), strict=True):
        sides = torch.tensor([(width := math.sqrt(size**2 / ratio), width * ratio) for size in own for ratio in ratios])
        cells.append(torch.cat([sides / -2, sides / 2], dim=1))
    if len(set(map(len, cells))) > 1 or sum(map(len, cells)) > MAX_CELL_ANCHORS:
        anchors.refuse(key("sizes"), f"each level needs as many anchors, and the limit is {MAX_CELL_ANCHORS} in all")
    return cells


def angles(anchors: Settings, shapes: int) -> list[float]:
    """Those that each of so many anchors takes."""
    given = anchors.raw("ANGLES", None)
    is_nested = isinstance(given, list) and given and isinstance(given[0], list)
    own = anchors.reals("ANGLES.0" if is_nested else "ANGLES", [-90, 0, 90], least=-math.inf)
    if (is_nested and any(other != own for other in given)) or len(own) > min(MAX_ANGLES, MAX_CELL_ANCHORS // shapes):
        anchors.refuse(
            "ANGLES", f"all levels need the same, at most {MAX_ANGLES}, and {MAX_CELL_ANCHORS} anchors in all"
        )
    return own


def implied(mean: Sequence[float], std: Sequence[float], cells: Sequence[Tensor]) -> dict[str, Tensor]:
    anchors = {f"proposal_generator.anchor_generator.cell_anchors.{level}": cell for level, cell in enumerate(cells)}
    return {"pixel_mean": torch.tensor(mean), "pixel_std": torch.tensor(std)} | anchors


def sampler(section: Settings, key: Callable[[str], str], overlaps: Sequence[float], is_rpn: bool) -> Sampler:
    samples, fraction = (256, 0.5) if is_rpn else (512, 0.25)
    training = section.of_training()
    samples = training.whole(key("batch_size_per_image"), samples)
    fraction = training.real(key("positive_fraction"), fraction, most=1)
    return Sampler(samples, fraction, max(overlaps), min(overlaps), keep_best=is_rpn)


def box_loss(section: Settings, kind_key: str, beta_key: str, oriented: bool = False) -> nn.Module:
    kind = section.of_training().choice(kind_key, "smooth_l1", _BOX_LOSSES[: 1 if oriented else None])
    beta = section.of_training().real(beta_key, 0)
    return SmoothL1Loss(beta) if kind == "smooth_l1" else IoULoss(kind)


def pooler(size: int, ratio: int, kind: str, places: tuple[list[int], list[int]], **level: Any) -> PyramidRoIAlign:
    preset = dataclasses.replace(DETECTRON2, aligned=kind != "ROIAlign", sampling_ratio=ratio, **level)
    return PyramidRoIAlign(size, places[1], levels=places[0], preset=preset, oriented=kind == "ROIAlignRotated")


def box_stage(
    layers: Part, classes: int, agnostic: bool, is_sigmoid: bool, weights: Sequence[float], iou: float, loss: nn.Module
) -> BoxStage:
    predictor = functools.partial(ClassAndBox, classes=classes, class_agnostic=agnostic, width=len(weights))
    preset = dataclasses.replace(DETECTRON2, coder_weights=four(weights[:4]))
    coder = OrientedCoder(preset, weights[4], as_detectron2=True) if len(weights) == 5 else None
    return BoxStage(layers, predictor, preset, iou, SigmoidClassifier() if is_sigmoid else None, loss, coder=coder)
