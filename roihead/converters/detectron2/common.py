"""What the readers of detectron2's two kinds of config, and of its live models, have in common.

A YAML config has in upper case many keys that a Python config has in lower case. A function that reads such keys takes
`to_case`, which is `str.upper` or `str.lower`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...detector import Transform
from ...head import IoULoss, KeypointPredictor, Sampler, SigmoidClassifier, SmoothL1Loss
from ...head.box.oriented import OrientedCoder
from ...head.box.predictors import ClassAndBox
from ...head.layers import ChannelNorm, ConvFcLayers, FixedBatchNorm, Norm, Style
from ...ops import Preset, PyramidRoIAlign
from ...ops.oriented import MAX_ANGLES
from ...ops.presets import DETECTRON2, just_above
from ...ops.proposals import MAX_CELL_ANCHORS
from ..common import (
    DEFAULT_MAX_SIZE,
    DEFAULT_MIN_SIZE,
    as_four_floats,
    contiguous_slices,
    make_transform,
    stage_loss_name,
)
from ..description import BoxStageSpec, KeypointSpec, ModuleFactory, existing
from ..settings import Settings

# The stride of each of a backbone's maps, by name and in the backbone's order.
MapStrides = Mapping[str, int]
ToCase = Callable[[str], str]

IMAGE_FORMATS = ("BGR", "RGB", "L")
DEFAULT_PRECOMPUTED_PROPOSALS = 1000  # per image, as in detectron2
# The first stage of a ResNet, RegNet or Swin has this stride. Each later stage doubles the stride.
FIRST_STAGE_STRIDE = 4
MAX_IMAGE_SIDE = 1 << 63  # just above sys.maxsize, which detectron2 writes for "no limit"
RPN_LOSS_NAMES = {"loss_rpn_cls": "loss_objectness", "loss_rpn_loc": "loss_rpn_box_reg"}  # detectron2's to ours

# The box layers of a C4 model, which only average each RoI's features after the shared ResNet stage.
AVERAGE_POOLING: ModuleFactory = functools.partial(ConvFcLayers, size=None)

# The norm for each name that detectron2's `get_norm` takes, which fixes 32 groups and the eps of 1e-6.
NORMS: dict[str, Norm | None] = {
    "": None,
    "FrozenBN": lambda width, **_: FixedBatchNorm(width).requires_grad_(False),
    "GN": functools.partial(nn.GroupNorm, 32),
    "LN": functools.partial(ChannelNorm, eps=1e-6),
    "BN": nn.BatchNorm2d,
    "SyncBN": nn.BatchNorm2d,
    "nnSyncBN": nn.BatchNorm2d,
    "naiveSyncBN": nn.BatchNorm2d,
    "naiveSyncBN_N": nn.BatchNorm2d,
}


@dataclass
class Levels:
    """The feature maps that an RPN or a pooler uses: each map's index among the backbone's outputs, and its stride."""

    indices: list[int]
    strides: list[Any]  # integers from a config, and floats from a live pooler


def read_test_sizes(config: Settings) -> tuple[int, int]:
    """Returns the shorter side of a resized image, and the limit on its longer side, from a YAML config."""
    min_size = config.get_int("INPUT.MIN_SIZE_TEST", DEFAULT_MIN_SIZE, minimum=0)
    max_size = config.get_int("INPUT.MAX_SIZE_TEST", DEFAULT_MAX_SIZE, maximum=MAX_IMAGE_SIDE)
    return min_size, max_size


def read_mean_and_std(model: Settings, to_case: ToCase, image_format: str) -> tuple[list[float], list[float]]:
    channels = 1 if image_format == "L" else 3
    mean = model.get_floats(to_case("pixel_mean"), [103.53, 116.28, 123.675], length=channels, minimum=-math.inf)
    std = model.get_floats(to_case("pixel_std"), [1, 1, 1], length=channels)
    return mean, std


def make_image_transform(
    sizes: tuple[int, int],
    mean: Sequence[float],
    std: Sequence[float],
    image_format: str,
    size_multiple: int,
    square_side: int = 0,
) -> Transform:
    """Returns the transform that resizes, normalises and pads as detectron2 does.

    Args:
        sizes: the shorter side of a resized image, and the limit on its longer side.
        mean, std: in 0..255, and in the channel order of `image_format`.
        size_multiple: each side is padded to a multiple of this number.
        square_side: if not 0, every image is padded to a square with this side, as ViTDet needs.
    """
    min_size, max_size = sizes
    if square_side:
        # No side is longer than `square_side` after the resize, so padding to a multiple of it gives that square.
        max_size = min(max_size, square_side)
        size_multiple = square_side
    return make_transform(
        mean,
        std,
        bgr=image_format == "BGR",
        min_size=[min_size],
        max_size=max_size,
        size_multiple=size_multiple,
        rounding="detectron2",
        filter="pillow",
    )


def read_levels(section: Settings, key: str, maps: MapStrides | None) -> Levels:
    """Returns the maps that `key` lists by name.

    `maps` is None if the backbone was refused. The result is then a placeholder with a ResNet's strides, so that
    the other keys get checked.
    """
    names = section.get(key, ["res4"])
    if maps is None:
        if not isinstance(names, list) or not names:
            section.refuse(key, "it must list the names of maps")
        indices = list(range(len(names)))
        return Levels(indices, [FIRST_STAGE_STRIDE * 2**index for index in indices])
    all_names = list(maps)
    if names not in contiguous_slices(all_names):
        section.refuse(key, f"it must list consecutive maps from {all_names}")
    return Levels([all_names.index(name) for name in names], [maps[name] for name in names])


def _is_list_of_lists(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], list)


def _read_list_per_level(anchors: Settings, key: str, default: list[float], num_levels: int) -> list[list[float]]:
    """Returns a list of numbers for each level. A single list, nested or not, serves every level."""
    value = anchors.get(key, default)
    if not _is_list_of_lists(value):
        return [anchors.get_floats(key, default)] * num_levels
    if len(value) == 1:
        return [anchors.get_floats(f"{key}.0")] * num_levels
    if len(value) != num_levels:
        anchors.refuse(key, f"it must hold one list, or one for each of the {num_levels} levels")
    return [anchors.get_floats(f"{key}.{level}") for level in range(num_levels)]


def read_cell_anchors(anchors: Settings, to_case: ToCase, num_levels: int) -> list[Tensor]:
    """Returns each level's anchors [A, 4], centred on the origin."""
    sizes = _read_list_per_level(anchors, to_case("sizes"), [32, 64, 128, 256, 512], num_levels)
    ratios = _read_list_per_level(anchors, to_case("aspect_ratios"), [0.5, 1, 2], num_levels)
    cell_anchors = []
    for level_sizes, level_ratios in zip(sizes, ratios, strict=True):
        shapes = []
        for size in level_sizes:
            for ratio in level_ratios:
                # The anchor's area is size**2, and `ratio` is its height divided by its width.
                width = math.sqrt(size**2 / ratio)
                shapes.append((width, width * ratio))
        cell_anchors.append(centred_boxes(torch.tensor(shapes)))

    counts = [len(level) for level in cell_anchors]
    if len(set(counts)) > 1 or sum(counts) > MAX_CELL_ANCHORS:
        anchors.refuse(
            to_case("sizes"),
            "every level must have the same number of anchor shapes, "
            f"and all levels together at most {MAX_CELL_ANCHORS}",
        )
    return cell_anchors


def centred_boxes(shapes: Tensor) -> Tensor:
    """Returns the boxes [A, 4] around the origin that have the widths and heights in `shapes` [A, 2]."""
    return torch.cat([-shapes / 2, shapes / 2], dim=1)


def read_anchor_angles(anchors: Settings, num_shapes: int) -> list[float]:
    """Returns the angles that each anchor shape takes. `num_shapes` is the sum of the shapes of all levels."""
    value = anchors.get("ANGLES", None)
    is_per_level = _is_list_of_lists(value)
    angles = anchors.get_floats("ANGLES.0" if is_per_level else "ANGLES", [-90, 0, 90], minimum=-math.inf)
    levels_differ = is_per_level and any(level != angles for level in value)
    if levels_differ or len(angles) > min(MAX_ANGLES, MAX_CELL_ANCHORS // num_shapes):
        anchors.refuse(
            "ANGLES",
            f"every level must have the same angles, with at most {MAX_ANGLES} angles, "
            f"and all levels together at most {MAX_CELL_ANCHORS} combinations of shape and angle",
        )
    return angles


def shift_anchors(cell_anchors: Sequence[Tensor], offset: float, strides: Sequence[int]) -> list[Tensor]:
    """Moves each level's anchors right and down by `offset` times the level's stride."""
    return [anchors + offset * stride for anchors, stride in zip(cell_anchors, strides, strict=True)]


def implied_tensors(mean: Sequence[float], std: Sequence[float], cell_anchors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Returns the tensors that follow from the config, by their keys in a detectron2 checkpoint.

    Some checkpoints store the mean, std and anchors, which our model does not have in its state dict. The loader
    compares the stored tensors with the ones returned here, and then drops them.
    """
    tensors = {"pixel_mean": torch.tensor(mean), "pixel_std": torch.tensor(std)}
    for level, anchors in enumerate(cell_anchors):
        tensors[f"proposal_generator.anchor_generator.cell_anchors.{level}"] = anchors
    return tensors


def read_sampler(section: Settings, to_case: ToCase, iou_thresholds: Sequence[float], is_rpn: bool) -> Sampler:
    """Returns the sampler of an RPN or an RoI head, with detectron2's defaults for that part.

    `iou_thresholds` are the matcher's. A box below the lowest is background, and a box from the highest up is
    foreground. Only the RPN also makes each object's best box foreground.
    """
    training = section.warn_only_section()
    return Sampler(
        samples_per_image=training.get_int(to_case("batch_size_per_image"), 256 if is_rpn else 512),
        positive_fraction=training.get_float(to_case("positive_fraction"), 0.5 if is_rpn else 0.25, maximum=1),
        foreground_iou=max(iou_thresholds),
        background_iou=min(iou_thresholds),
        keep_best=is_rpn,
    )


def read_box_loss(section: Settings, type_key: str, beta_key: str, is_rotated: bool = False) -> nn.Module:
    """Returns the box regression loss, whose type and whose smooth L1 beta are at the two keys."""
    training = section.warn_only_section()
    loss_types = ["smooth_l1"] if is_rotated else ["smooth_l1", "giou", "diou", "ciou"]
    loss_type = training.get_choice(type_key, "smooth_l1", loss_types)
    beta = training.get_float(beta_key, 0)
    return SmoothL1Loss(beta) if loss_type == "smooth_l1" else IoULoss(loss_type)


def read_loss_weights(section: Settings, names: Mapping[str, str]) -> dict[str, float]:
    """Returns the weights in `loss_weight`, a dict or one number for all. `names` maps detectron2's names to ours."""
    is_dict = isinstance(section["loss_weight"].peek(), dict)
    training = section.warn_only_section()
    weights = {}
    for library_name, name in names.items():
        key = f"loss_weight.{library_name}" if is_dict else "loss_weight"
        weights[name] = training.get_float(key, 1)
    return weights


def box_loss_names(stage_index: int) -> dict[str, str]:
    """Returns our name for each loss of a box stage, by detectron2's name."""
    return {
        "loss_cls": stage_loss_name("loss_classifier", stage_index),
        "loss_box_reg": stage_loss_name("loss_box_reg", stage_index),
    }


def coder_preset(coder_weights: Sequence[float]) -> Preset:
    """Returns detectron2's conventions with these weights. A fifth weight, the angle's, is for `rotated_coder`."""
    return dataclasses.replace(DETECTRON2, coder_weights=as_four_floats(coder_weights[:4]))


def with_min_box_size(preset: Preset, min_box_size: float) -> Preset:
    """Returns the preset of an RPN that keeps only boxes strictly larger than `min_box_size`, as detectron2's does."""
    return dataclasses.replace(preset, min_size=just_above(min_box_size))


def rotated_coder(preset: Preset, coder_weights: Sequence[float]) -> OrientedCoder | None:
    """Returns the coder of rotated boxes if there is a fifth weight, for the angle."""
    if len(coder_weights) == 4:
        return None
    return OrientedCoder(preset, coder_weights[4], as_detectron2=True)


def make_pooler(
    size: Any,
    sampling_ratio: int,
    pooler_type: str,
    levels: Levels,
    canonical_scale: float = DETECTRON2.canonical_scale,
    canonical_level: int = DETECTRON2.canonical_level,
) -> PyramidRoIAlign:
    """Returns the equivalent of an `ROIPooler` of the type "ROIAlign", "ROIAlignV2" or "ROIAlignRotated"."""
    preset = dataclasses.replace(
        DETECTRON2,
        aligned=pooler_type != "ROIAlign",
        sampling_ratio=sampling_ratio,
        canonical_scale=canonical_scale,
        canonical_level=canonical_level,
    )
    is_rotated = pooler_type == "ROIAlignRotated"
    return PyramidRoIAlign(size, levels.strides, levels=levels.indices, preset=preset, oriented=is_rotated)


def make_box_stage(
    layers: ModuleFactory,
    *,
    num_classes: int,
    class_agnostic: bool,
    uses_sigmoid: bool,
    coder_weights: Sequence[float],
    foreground_iou: float,
    regression_loss: nn.Module,
) -> BoxStageSpec:
    """Returns a stage whose predictor is the equivalent of `FastRCNNOutputLayers`."""
    preset = coder_preset(coder_weights)
    predictor = functools.partial(
        ClassAndBox, classes=num_classes, class_agnostic=class_agnostic, width=len(coder_weights)
    )
    return BoxStageSpec(
        layers,
        predictor,
        preset,
        classifier=SigmoidClassifier() if uses_sigmoid else None,
        regression_loss=regression_loss,
        rotated_coder=rotated_coder(preset, coder_weights),
        foreground_iou=foreground_iou,
    )


def make_keypoints(pool: nn.Module, conv_widths: Sequence[int], num_keypoints: int) -> KeypointSpec:
    """Returns the equivalent of a `KRCNNConvDeconvUpsampleHead`."""
    without_norm = Style()
    return KeypointSpec(
        pool=existing(pool),
        head=lambda channels: without_norm.blocks(channels, conv_widths),
        predictor=lambda _channels: KeypointPredictor(conv_widths[-1], num_keypoints),
    )
