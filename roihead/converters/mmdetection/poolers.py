"""Reads the RoI extractors, which pool features."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from ...head.layers import Style
from ...head.poolers import AllLevels, DeformablePooler
from ...ops import PyramidRoIAlign
from ...ops.presets import MMDETECTION
from ..common import MAX_POOLED_SIZE, MAX_SAMPLING_RATIO
from ..description import ModuleFactory, existing
from ..settings import Settings
from .layers import read_plugin, read_type

# The types of `roi_layer` that each type of extractor may have.
_LAYER_TYPES = {
    "SingleRoIExtractor": ["RoIAlign", "DeformRoIPoolPack", "ModulatedDeformRoIPoolPack"],
    "GenericRoIExtractor": ["RoIAlign"],
    "RotatedSingleRoIExtractor": ["RoIAlignRotated"],
}


@dataclass
class Pooler:
    """An RoI extractor.

    Attributes:
        make: makes the whole extractor, with any layers that it has beside RoIAlign.
        roi_align: a plain RoIAlign with the extractor's output size and strides.
    """

    make: ModuleFactory
    roi_align: PyramidRoIAlign

    @property
    def strides(self) -> list[float]:
        return [1 / scale for scale in self.roi_align.scales]


def read_roi_align(extractor: Settings, levels: Sequence[int] | None = None) -> PyramidRoIAlign:
    """Returns the plain RoIAlign of an extractor. It pools the maps at `levels`, or by default the first ones."""
    layer = extractor["roi_layer"]
    strides = extractor.get_ints("featmap_strides")
    if strides != [strides[0] * 2**level for level in range(len(strides))]:
        extractor.refuse("featmap_strides", "each stride must be twice the previous stride")
    layer.require_default("pool_mode", "avg")
    ratio_key = layer.first_present("sampling_ratio", "sample_num")
    preset = dataclasses.replace(
        MMDETECTION,
        aligned=layer.get_bool("aligned", True),
        sampling_ratio=layer.get_int(ratio_key, 0, minimum=-1, maximum=MAX_SAMPLING_RATIO),
        # A box of side `finest_scale` goes to the finest map, whose level is log2 of its stride.
        canonical_scale=extractor.get_float("finest_scale", 56, minimum=1),
        canonical_level=round(math.log2(strides[0])),
    )
    size_key = layer.first_present("output_size", "out_size")
    size: int | list[int]
    if isinstance(layer.get(size_key), list):
        size = layer.get_ints(size_key, length=2)
    else:
        size = layer.get_int(size_key, maximum=MAX_POOLED_SIZE)
    return PyramidRoIAlign(size, strides, levels=levels, preset=preset)


def read_pooler(extractor: Settings) -> Pooler:
    layer = extractor["roi_layer"]
    extractor_type = read_type(extractor, _LAYER_TYPES)
    layer_type = read_type(layer, _LAYER_TYPES[extractor_type])
    roi_align = read_roi_align(extractor)
    extractor.skip("out_channels", "roi_layer.use_torchvision")

    if layer_type == "RoIAlignRotated":
        layer.get_choice("clockwise", False, [True])
        roi_align.oriented = True
    if extractor_type == "GenericRoIExtractor":
        extractor.require_default("aggregation", "sum")
        before_sum = _read_generic_layer(extractor["pre_cfg"])
        after_sum = _read_generic_layer(extractor["post_cfg"])
        if len(roi_align.scales) > 1:  # with one level, MMDetection skips pre_cfg and post_cfg
            return Pooler(functools.partial(AllLevels, pool=roi_align, before=before_sum, after=after_sum), roi_align)
    if layer_type in ("RoIAlign", "RoIAlignRotated"):
        return Pooler(existing(roi_align), roi_align)

    layer.skip("output_channels")
    deformable_pooler = functools.partial(
        DeformablePooler,
        pool=roi_align,
        hidden=layer.get_int("deform_fc_channels", 1024),
        gamma=layer.get_float("gamma", 0.1),
        modulated=layer_type == "ModulatedDeformRoIPoolPack",
    )
    return Pooler(deformable_pooler, roi_align)


def _read_generic_layer(section: Settings) -> ModuleFactory:
    """Reads the `pre_cfg` or `post_cfg` of a `GenericRoIExtractor`."""
    if not section.is_present:
        return lambda _channels: nn.Identity()
    if section["type"].peek() != "ConvModule":
        _name, make_plugin = read_plugin(section)
        return make_plugin
    section.skip("type", "in_channels", "out_channels", "inplace")
    kernel_size = section.get_choice("kernel_size", None, [1, 3, 5, 7])
    section.get_choice("padding", 0, [kernel_size // 2])
    without_norm = Style()
    return lambda channels: without_norm.block(channels, channels, kernel_size)
