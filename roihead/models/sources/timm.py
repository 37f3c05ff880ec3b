"""A timm backbone, on which `roihead train` builds a detector to suit its data."""

from pathlib import Path
from typing import Any

from torch import nn

from ..._hub import is_hub_address, local_checkpoint
from ...detector import Detector
from ...detector.backbone import timm_backbone
from ...detector.build import build_detector
from ...head import BoxLayers, KeypointLayers, MaskLayers, MaskPredictor, Sampler
from ...ops import Preset
from ..checkpoints import CHECKPOINT_SUFFIXES, Checkpoint
from ..spec import ModelSpec
from .base import BuiltModel, ModelSource

TIMM_PREFIX = "timm:"
_MAX_SMALL_BACKBONE = 16_000_000  # parameters. Such a backbone gets a narrow pyramid and head
_NARROW_WIDTH = 64


class TimmSource(ModelSource):
    """A detector on a timm backbone.

    The weights are a file of the backbone's weights, "DEFAULT" for timm's published weights, None for random weights,
    or a run's checkpoint of the whole detector.
    """

    is_name = True

    def build_to_train(self, weights: str | None, spec: ModelSpec) -> BuiltModel:
        if self.earlier_spec(weights):
            return self.build(weights)
        return BuiltModel(self._detector(spec, weights), None)

    def build_without_checkpoint(self) -> BuiltModel:
        return self.build_from(None)

    def earlier_spec(self, weights: str | None) -> ModelSpec | None:
        # A backbone's weights may also be in a format that only timm reads, and those cannot be from a run.
        is_checkpoint = weights is not None and (
            is_hub_address(weights) or Path(weights).suffix.lower() in CHECKPOINT_SUFFIXES
        )
        return super().earlier_spec(weights) if is_checkpoint else None

    def build_from(self, checkpoint: Checkpoint | None) -> BuiltModel:
        raise ValueError(
            f"{self.name} is only a backbone. Train it with `roihead train`, and give that run's checkpoint"
        )

    def architecture(self, spec: ModelSpec, checkpoint: Checkpoint) -> nn.Module:
        return self._detector(spec, weights=None)

    def _detector(self, spec: ModelSpec, weights: str | None) -> Detector:
        backbone = timm_backbone(self.name, pretrained=weights is not None, channels=3, file=backbone_file(weights))
        num_classes = len(spec.class_names) + 1
        is_small = sum(parameter.numel() for parameter in backbone.parameters()) < _MAX_SMALL_BACKBONE
        return build_detector(
            backbone,
            num_classes,
            masks=spec.masks,
            oriented=spec.oriented and not spec.anchor_elongations,  # adapting gives it its rotated anchors
            num_keypoints=spec.keypoints,
            aspect_ratios=spec.aspect_ratios,
            preset=Preset(aligned=True, box_loss_beta=0.0),
            **(_narrow_parts(spec, num_classes) if is_small else {}),
        )


def backbone_file(weights: str | None) -> str | None:
    """Returns the local file of a backbone's weights, or None for published or random ones."""
    return None if weights is None or weights == "DEFAULT" else str(local_checkpoint(weights))


def _narrow_parts(spec: ModelSpec, num_classes: int) -> dict[str, Any]:
    """Returns the arguments of `build_detector` for a small backbone."""
    width = _NARROW_WIDTH
    parts = {
        "width": width,
        "box_head": BoxLayers(in_features=width * 7 * 7, width=256),  # the box pooler's crops are 7 by 7
        "sampler": Sampler(samples_per_image=128),
        "proposals": (500, 300),  # in training, and in inference
    }
    if spec.masks:
        parts["mask_head"] = MaskLayers(width, width)
        parts["mask_predictor"] = MaskPredictor(width, num_classes, width)
    if spec.keypoints:
        parts["keypoint_head"] = KeypointLayers(in_channels=width, width=96, depth=4)
    return parts
