"""Reads the sections `bbox_head` and `shared_head`."""

import functools
from typing import Any

from torch import nn

from ...detector.backbones.resnet import DEPTHS, Stage
from ...head.box.double import DoubleLayers
from ...head.box.predictors import ClassAndBox, NormalisedLinear
from ...head.layers import ConvFcLayers
from ..common import MAX_LAYERS, shared_resnet_stage
from ..description import BoxStageSpec, ModuleFactory
from ..settings import Settings
from .coders import read_coder, read_rotated_coder
from .layers import is_caffe_style, read_deformable_conv, read_style, read_type, require_num_classes
from .training import read_classifier, read_loss_weight, read_regression_loss

# The numbers of convolutions and of linear layers in the types that fix them.
_FIXED_DEPTHS = {"Shared2FCBBoxHead": (0, 2), "Shared4Conv1FCBBoxHead": (4, 1), "RotatedShared2FCBBoxHead": (0, 2)}
_HEAD_TYPES = (*_FIXED_DEPTHS, "ConvFCBBoxHead", "SCNetBBoxHead", "BBoxHead", "DoubleConvFCBBoxHead")


def read_shared_head(section: Settings) -> ModuleFactory:
    """Reads the last stage of a ResNet, which a C4 model runs on each RoI."""
    read_type(section, ["ResLayer"])
    section.require_default("stage", 3)  # the last of four, whose widths follow
    section.skip("with_cp")
    stage = Stage(
        blocks=DEPTHS[section.get_choice("depth", None, [50, 101, 152])][-1],
        width=2048,
        inner=512,
        style=read_style(section, has_norm=True),
        stride=section.get_int("stride", 2),
        dilation=section.get_int("dilation", 1),
        stride_first=is_caffe_style(section),
        middle=read_deformable_conv(section["dcn"]) if "dcn" in section else None,
    )
    return shared_resnet_stage(stage, freeze_statistics=section.get_bool("norm_eval", True))


def read_normalisation(section: Settings) -> dict[str, Any]:
    """Returns the keyword arguments of a `NormedLinear` or a `NormedConv2d`."""
    return {
        "temperature": section.get_float("tempearture", 20),  # MMDetection misspells this key
        "power": section.get_float("power", 1),
        "eps": section.get_float("eps", 1e-6),
    }


def read_box_stage(
    box: Settings, input_size: list[int], num_classes: int, is_rotated: bool
) -> tuple[BoxStageSpec, dict[str, float]]:
    """Returns one box stage, and the weights of its losses. `input_size` is the height and width of a pooled RoI."""
    head_type = read_type(box, _HEAD_TYPES)
    require_num_classes(box, num_classes)
    box.skip("roi_feat_size", "in_channels")
    box.require_defaults(with_cls=True, with_reg=True, predict_box_type="rbox" if is_rotated else "hbox")
    read_type(box["reg_predictor_cfg"], ["Linear"], "Linear")
    classifier_layer = _read_classifier_layer(box["cls_predictor_cfg"])
    classifier, num_background_logits = read_classifier(box["loss_cls"], num_classes)
    regression_loss, regression_weight = read_regression_loss(box, beta_if_absent=1, is_rotated=is_rotated)

    if head_type == "DoubleConvFCBBoxHead":
        layers, num_box_features = _read_double_layers(box, input_size)
    else:
        layers = _read_layers(box, head_type, input_size)
        num_box_features = 0  # all features serve both the classes and the boxes
    predictor = functools.partial(
        ClassAndBox,
        classes=num_classes,
        class_agnostic=box.get_bool("reg_class_agnostic", False),
        classifier=classifier_layer,
        background_logits=num_background_logits,
        box_features=num_box_features,
        width=5 if is_rotated else 4,
    )

    rotated_coder = None
    if is_rotated:
        preset, rotated_coder = read_rotated_coder(box["bbox_coder"])
    else:
        preset = read_coder(box["bbox_coder"], stds_if_absent=[0.1, 0.1, 0.2, 0.2])
    stage = BoxStageSpec(layers, predictor, preset, classifier, regression_loss, rotated_coder)
    return stage, {"loss_classifier": read_loss_weight(box["loss_cls"]), "loss_box_reg": regression_weight}


def _read_classifier_layer(section: Settings) -> Any:
    layer_type = read_type(section, ["Linear", "NormedLinear"], "Linear")
    section.require_default("bias", True)
    if layer_type == "NormedLinear":
        return functools.partial(NormalisedLinear, **read_normalisation(section))
    return nn.Linear


def _read_layers(box: Settings, head_type: str, input_size: list[int]) -> ModuleFactory:
    # With a size of None, `ConvFcLayers` averages over the RoI in place of flattening it.
    size = None if box.get_bool("with_avg_pool", False) else input_size
    if head_type == "BBoxHead":
        return functools.partial(ConvFcLayers, size=size)

    box.require_defaults(num_cls_convs=0, num_cls_fcs=0, num_reg_convs=0, num_reg_fcs=0)
    default_convs, default_fcs = _FIXED_DEPTHS.get(head_type, (0, 0))
    num_convs = box.get_int("num_shared_convs", default_convs, minimum=0, maximum=MAX_LAYERS)
    num_fcs = box.get_int("num_shared_fcs", default_fcs, minimum=0, maximum=MAX_LAYERS)
    return functools.partial(
        ConvFcLayers,
        size=size,
        widths=[box.get_int("conv_out_channels", 256)] * num_convs,
        fc_widths=[box.get_int("fc_out_channels", 1024)] * num_fcs,
        style=read_style(box),
    )


def _read_double_layers(box: Settings, input_size: list[int]) -> tuple[ModuleFactory, int]:
    """Returns Double-Head's layers, and how many of their output features serve the boxes."""
    box.require_default("with_avg_pool", True)
    width = box.get_int("conv_out_channels", 1024, minimum=4)
    num_blocks = box.get_int("num_convs", maximum=MAX_LAYERS)
    blocks = Stage(blocks=num_blocks, width=width, inner=width // 4, style=read_style(box, has_norm=True), stride=1)
    fc_widths = [box.get_int("fc_out_channels", 1024)] * box.get_int("num_fcs", maximum=MAX_LAYERS)
    return functools.partial(DoubleLayers, size=input_size, width=width, fc_widths=fc_widths, blocks=blocks), width
