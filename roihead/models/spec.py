"""How `roihead train` made a model and fitted it to its data. Its checkpoint holds this, to build it again."""

from dataclasses import dataclass
from typing import Any

import msgspec

from ..detector import Detector
from ..head import (
    BoxLayers,
    KeypointLayers,
    MaskLayers,
    MaskPredictor,
    Sampler,
)
from ..ops import Preset
from .checkpoints import Checkpoint

KEY = "roihead_plan"
TIMM = "timm:"
_SMALL = 16_000_000  # parameters of a backbone that gets a narrow pyramid and head


@dataclass(frozen=True)
class ModelSpec:
    source: str  # the MODEL that it started from
    class_names: list[str]  # without the background
    masks: bool
    keypoints: int
    aspect_ratios: list[float]  # of a timm model's anchors
    detections: int  # the least limit. A model that allows more keeps its own
    size: tuple[int, int] | None  # the shorter side and the limit on the longer one, or None for the model's own
    anchor: float | None  # the side of the smallest anchor. The others and the poolers' levels keep their proportion
    config: str | None = None  # as JSON, where the source is one
    tile: int | None = None
    bands: list[int] | None = None
    value_range: list[float] | None = None
    mean: list[float] | None = None  # of each channel, where there are bands or a range
    std: list[float] | None = None
    oriented: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint | None) -> "ModelSpec | None":
        if checkpoint is None or KEY not in checkpoint.notes:
            return None
        try:
            return msgspec.convert(checkpoint.notes[KEY], cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"{checkpoint.path} does not describe its model: {error}") from error

    def names_by_label(self, model: Detector) -> list[str]:
        return (
            [*self.class_names, "background"] if model.roi_heads.background_last else ["background", *self.class_names]
        )


def from_timm(plan: ModelSpec, weights: str | None) -> Detector:
    """`weights` are the backbone's: a file, DEFAULT for timm's, or None."""
    from ..detector.backbone import timm_backbone
    from ..detector.build import build_detector

    backbone = timm_backbone(plan.source, weights is not None, 3, None if weights == "DEFAULT" else weights)
    classes, parts = len(plan.class_names) + 1, dict[str, Any]()
    if sum(parameter.numel() for parameter in backbone.parameters()) < _SMALL:
        parts = {"width": 64, "box_head": BoxLayers(64 * 49, 256), "sampler": Sampler(128), "proposals": (500, 300)}
        if plan.masks:
            parts |= {"mask_head": MaskLayers(64, 64), "mask_predictor": MaskPredictor(64, classes, 64)}
        if plan.keypoints:
            parts["keypoint_head"] = KeypointLayers(64, 96, 4)
    preset = Preset(aligned=True, box_loss_beta=0.0)
    return build_detector(
        backbone,
        classes,
        plan.masks,
        plan.oriented,
        num_keypoints=plan.keypoints,
        aspect_ratios=plan.aspect_ratios,
        preset=preset,
        **parts,
    )
