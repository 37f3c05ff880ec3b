"""The sections of `roi_head` that pool and that find boxes."""

import functools
from typing import Any

from torch import nn

from ...detector.backbones.resnet import DEPTHS, Stage
from ...head import Classifier, SeesawClassifier, SigmoidClassifier
from ...head.box.double import DoubleLayers
from ...head.box.predictors import ClassAndBox, NormalisedLinear
from ...head.layers import PLAIN, ConvFcLayers
from ...head.poolers import AllLevels, DeformablePooler
from ...ops import PyramidRoIAlign
from ..description import BoxStage, Part
from ..parts import as_it_is, shared_stage
from ..settings import Settings
from .backbones import deformable
from .layers import plugin, style_of, type_of
from .rotated import read_oriented
from .rpn import read_coder
from .stages import pyramid_pooler
from .training import regression_loss, weight_of

# Their convolutions and linear layers.
_HEADS = {"Shared2FCBBoxHead": (0, 2), "Shared4Conv1FCBBoxHead": (4, 1), "RotatedShared2FCBBoxHead": (0, 2)}
_OTHER_HEADS = ("ConvFCBBoxHead", "SCNetBBoxHead", "BBoxHead", "DoubleConvFCBBoxHead")


def read_pooler(extractor: Settings) -> tuple[Part, PyramidRoIAlign]:
    """And the plain pooler that has its sizes and strides."""
    layer, kinds = extractor["roi_layer"], ["RoIAlign", "DeformRoIPoolPack", "ModulatedDeformRoIPoolPack"]
    name = type_of(extractor, ["SingleRoIExtractor", "GenericRoIExtractor", "RotatedSingleRoIExtractor"])
    is_generic, oriented = name.startswith("Generic"), name.startswith("Rotated")
    kind = type_of(layer, ["RoIAlignRotated"] if oriented else kinds[:1] if is_generic else kinds)
    pool = pyramid_pooler(extractor)
    if oriented:
        pool.oriented = layer.choice("clockwise", False, [True])
    extractor.skip("out_channels", "roi_layer.use_torchvision")
    if is_generic:
        extractor.only("aggregation", "sum")
        before, after = (_around(extractor[key]) for key in ("pre_cfg", "post_cfg"))
        if len(pool.scales) > 1:
            return functools.partial(AllLevels, pool=pool, before=before, after=after), pool
    if kind.startswith("RoIAlign"):
        return as_it_is(pool), pool
    layer.skip("output_channels")
    options: dict[str, Any] = {"hidden": layer.whole("deform_fc_channels", 1024), "gamma": layer.real("gamma", 0.1)}
    return functools.partial(DeformablePooler, pool=pool, modulated=kind == kinds[2], **options), pool


def _around(section: Settings) -> Part:
    if not section.is_given:
        return lambda _: nn.Identity()
    if section["type"].peek() != "ConvModule":
        return plugin(section)[1]
    section.skip("type", "in_channels", "out_channels", "inplace")
    size = section.choice("kernel_size", None, [1, 3, 5, 7])
    section.choice("padding", 0, [size // 2])
    return lambda width: PLAIN.block(width, width, size)


def read_shared(layers: Settings) -> Part:
    type_of(layers, ["ResLayer"])
    layers.only("stage", 3)
    layers.skip("with_cp")
    stage = Stage(
        DEPTHS[layers.choice("depth", None, [50, 101, 152])][3],
        2048,
        512,
        style_of(layers, has_norm=True),
        layers.whole("stride", 2),
        layers.whole("dilation", 1),
        stride_first=layers.choice("style", "pytorch", ["pytorch", "caffe"]) == "caffe",
        middle=deformable(layers["dcn"]) if "dcn" in layers else None,
    )
    return shared_stage(stage, layers.flag("norm_eval", True))


def normalising(section: Settings) -> dict[str, Any]:
    temperature = section.real("tempearture", 20)  # as MMDetection spells it
    return {"temperature": temperature, "power": section.real("power", 1), "eps": section.real("eps", 1e-6)}


def read_box_stage(box: Settings, size: list[int], classes: int, oriented: bool) -> tuple[BoxStage, dict[str, float]]:
    """And its losses' weights."""
    kind = type_of(box, [*_HEADS, *_OTHER_HEADS])
    box.choice("num_classes", 80, [classes])
    box.skip("roi_feat_size", "in_channels")
    box.usual(with_cls=True, with_reg=True, predict_box_type="rbox" if oriented else "hbox")
    type_of(box["reg_predictor_cfg"], ["Linear"], "Linear")
    linear: Any = nn.Linear
    if type_of(given := box["cls_predictor_cfg"], ["Linear", "NormedLinear"], "Linear") == "NormedLinear":
        linear = functools.partial(NormalisedLinear, **normalising(given))
    given.only("bias", True)
    (classifier, background), (loss, weight) = _classifier(box["loss_cls"], classes), regression_loss(box, 1, oriented)
    layers, box_features = _double(box, size) if kind == "DoubleConvFCBBoxHead" else (_layers(box, kind, size), 0)
    predictor = functools.partial(
        ClassAndBox,
        classes=classes,
        class_agnostic=box.flag("reg_class_agnostic", False),
        classifier=linear,
        background_logits=background,
        box_features=box_features,
        width=4 + oriented,
    )
    preset, coder = read_oriented(box["bbox_coder"]) if oriented else (read_coder(box, [0.1, 0.1, 0.2, 0.2]), None)
    stage = BoxStage(layers, predictor, preset, 0.5, classifier, loss, coder=coder)
    return stage, {"loss_classifier": weight_of(box.of_training("loss_cls")), "loss_box_reg": weight}


def _classifier(loss: Settings, classes: int) -> tuple[Classifier, int]:
    """And how many logits the background has. Any other loss may have an activation of its own."""
    kind = type_of(loss, ["CrossEntropyLoss", "CrossEntropyCustomLoss", "SeesawLoss"], "CrossEntropyLoss")
    if kind == "SeesawLoss":
        loss.skip("return_dict")
        loss.not_followed("eps", usual=0.01)
        loss.only("use_sigmoid", False)
        return SeesawClassifier(classes + 1, loss.real("p", 0.8), loss.real("q", 2)), 2
    if kind == "CrossEntropyCustomLoss" and loss.flag("use_sigmoid", False):
        return SigmoidClassifier(), 0
    loss.not_followed("use_sigmoid", usual=False)  # with which MMDetection still predicts by a softmax
    weights = loss.of_training().reals("class_weight", [1] * (classes + 1), classes + 1, 0)
    return Classifier(weights if "class_weight" in loss else None), 1


def _layers(box: Settings, kind: str, size: list[int]) -> Part:
    if kind == "BBoxHead":
        return functools.partial(ConvFcLayers, size=None if box.flag("with_avg_pool", False) else size)
    box.usual(**{f"num_{a}_{b}": 0 for a in ("cls", "reg") for b in ("convs", "fcs")})
    convs, fcs = _HEADS.get(kind, (0, 0))
    return functools.partial(
        ConvFcLayers,
        size=None if box.flag("with_avg_pool", False) else size,
        widths=[box.whole("conv_out_channels", 256)] * box.whole("num_shared_convs", convs, 0, 64),
        fc_widths=[box.whole("fc_out_channels", 1024)] * box.whole("num_shared_fcs", fcs, 0, 64),
        style=style_of(box),
    )


def _double(box: Settings, size: list[int]) -> tuple[Part, int]:
    box.only("with_avg_pool", True)
    width = box.whole("conv_out_channels", 1024, 4)
    blocks = Stage(box.whole("num_convs", most=64), width, width // 4, style_of(box, has_norm=True), stride=1)
    fc_widths = [box.whole("fc_out_channels", 1024)] * box.whole("num_fcs", most=64)
    return functools.partial(DoubleLayers, size=size, width=width, fc_widths=fc_widths, blocks=blocks), width
