"""The sizes, thresholds, limits and bands that the command line may change in a model."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..converters import convert
from ..detector import Detector, head_of
from ..head import RoIHead
from ..structures.metadata import Metadata, Size, as_size

_HEAD_SETTINGS = ("score_thresh", "nms_thresh", "nms_across_classes", "detections_per_img")


@dataclass(frozen=True)
class Overrides:
    """Settings to change. None leaves one as the model has it."""

    min_size: int | None = None
    max_size: int | None = None
    score_thresh: float | None = None
    nms_thresh: float | None = None
    nms_across_classes: bool | None = None
    detections_per_img: int | None = None
    canvas: Size | None = None
    proposals: int | None = None
    bands: list[int] | None = None
    value_range: list[float] | None = None

    @classmethod
    def from_metadata(cls, metadata: Metadata) -> "Overrides":
        """Returns the settings of an exported detector."""
        assert metadata.resize is not None
        return cls(
            min_size=metadata.resize.min_size,
            max_size=metadata.resize.max_size,
            score_thresh=metadata.score_threshold,
            nms_thresh=metadata.iou_threshold,
            nms_across_classes=metadata.nms_across_classes,
            detections_per_img=metadata.max_detections,
            canvas=as_size(metadata.resize.canvas),
            proposals=metadata.max_proposals,
            bands=metadata.bands,
            value_range=metadata.value_range,
        )

    def differences_from(self, other: "Overrides") -> dict[str, Any]:
        """Returns, by name, the settings that are not None here and that have another value in `other`."""
        settings = dataclasses.asdict(self)
        return {name: value for name, value in settings.items() if value not in (None, getattr(other, name))}

    def apply(self, model: nn.Module) -> Detector | RoIHead:
        """Returns a roihead model with these settings.

        A roihead model is changed in place. Any other model is converted first.
        """
        converted = model if isinstance(model, Detector | RoIHead) else convert(model)
        chosen_settings = self.differences_from(Overrides())  # all that are not None
        for name, value in chosen_settings.items():
            if name in _HEAD_SETTINGS:
                setattr(head_of(converted), name, value)
            elif isinstance(converted, Detector):
                _set_on_detector(converted, name, value)
            else:
                missing = "RPN" if name == "proposals" else "resize rule"
                raise ValueError(f"this model has no {missing}, so its {name} cannot be set")
        if self.min_size and not self.max_size and isinstance(converted, Detector):
            max_size = converted.transform.max_size
            if self.min_size > max_size:
                raise ValueError(f"the max_size, {max_size}, keeps images below the min_size. Give --max-size too")
        return converted


def _set_on_detector(model: Detector, name: str, value: Any) -> None:
    if name in ("min_size", "max_size") and model.transform.fixed_size:
        raise ValueError(f"this model has no resize rule, so its {name} cannot be set")
    if name == "proposals":  # the RPN's limits are pairs, for training and for inference
        rpn = model.rpn
        rpn.max_proposals = rpn.max_proposals[0], value
        rpn.top_per_level = rpn.top_per_level[0], max(rpn.top_per_level[1], value)
    elif name == "min_size":
        model.transform.min_size = [value]
    else:
        setattr(model.transform, name, value)
