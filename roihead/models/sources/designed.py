"""One of the designed models: `nano`, `small` or `medium`."""

from ...detector import Detector
from ...detector.build import build_detector
from ..checkpoints import Checkpoint
from ..spec import ModelSpec
from .base import BuiltModel
from .timm import TimmSource, backbone_file


class DesignedSource(TimmSource):
    """A designed model, whose weights are given as those of a timm backbone are."""

    def build_from(self, checkpoint: Checkpoint | None) -> BuiltModel:
        raise ValueError(
            f"{self.name} has weights only for its backbone. Train it with `roihead train`, and give that run's "
            "checkpoint"
        )

    def _detector(self, spec: ModelSpec, weights: str | None) -> Detector:
        return build_detector(
            self.name,
            num_classes=len(spec.class_names) + 1,
            masks=spec.masks,
            pretrained=backbone_file(weights) or weights is not None,
            num_keypoints=spec.keypoints,
            aspect_ratios=spec.aspect_ratios,
        )
