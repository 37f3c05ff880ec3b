"""The sizes, thresholds, limits and bands that the command line may change in a model."""

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..converters import convert
from ..detector import Detector, head_of
from ..head import RoIHead
from ..structures.metadata import Metadata, Size, as_size


@dataclass(frozen=True)
class Overrides:
    """None keeps the model's own."""

    min_size: int | None = None
    max_size: int | None = None
    score_thresh: float | None = None
    nms_thresh: float | None = None
    detections_per_img: int | None = None
    canvas: Size | None = None
    proposals: int | None = None
    bands: list[int] | None = None
    value_range: list[float] | None = None

    @classmethod
    def of(cls, metadata: Metadata) -> "Overrides":
        """Those of an exported detector."""
        rule = metadata.resize
        assert rule is not None
        thresholds = metadata.score_threshold, metadata.iou_threshold
        limits = cls(rule.min_size, rule.max_size, *thresholds, metadata.max_detections, as_size(rule.canvas))
        told: dict[str, Any] = {"bands": metadata.bands, "value_range": metadata.value_range}
        return dataclasses.replace(limits, proposals=metadata.max_proposals, **told)

    def changes(self, other: "Overrides") -> dict[str, object]:
        """The limits set here that differ from `other`'s."""
        return {
            name: value for name, value in dataclasses.asdict(self).items() if value not in (None, getattr(other, name))
        }

    def apply(self, model: nn.Module) -> Detector | RoIHead:
        """Returns the model as one of ours, with these limits. One that is ours already is changed in place."""
        own = model if isinstance(model, Detector | RoIHead) else convert(model)
        for name, value in self.changes(Overrides()).items():
            if name in ("score_thresh", "nms_thresh", "detections_per_img"):
                setattr(head_of(own), name, value)
            elif isinstance(own, RoIHead) or (own.transform.fixed_size and name in ("min_size", "max_size")):
                raise ValueError(
                    f"this model has no {'RPN' if name == 'proposals' else 'resize rule'}, so its {name} cannot be set"
                )
            elif name == "proposals":
                assert isinstance(value, int)
                own.rpn.max_proposals = own.rpn.max_proposals[0], value
                own.rpn.top_per_level = own.rpn.top_per_level[0], max(own.rpn.top_per_level[1], value)
            else:
                setattr(own.transform, name, [value] if name == "min_size" else value)
        if self.min_size and isinstance(own, Detector) and self.min_size > own.transform.max_size:
            warnings.warn(f"the max_size, {own.transform.max_size}, keeps images below the min_size", stacklevel=2)
        return own
