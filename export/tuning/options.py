"""What the user asks of tuning."""

from dataclasses import dataclass

from roihead._files import PathLike
from roihead.data.categories import ClassMap
from roihead.data.labels import LabelOptions
from roihead.data.labels.split_names import split_named

DEFAULT_MAX_DROP = 0.005
_MAX_DROP_LIMIT = 0.1  # a larger number is more likely meant as points of AP, on a scale of 100


@dataclass(frozen=True)
class TuningOptions:
    """The arguments of `export_onnx` that concern tuning."""

    data: PathLike
    max_drop: float = DEFAULT_MAX_DROP
    split: str | None = None
    class_map: ClassMap | None = None
    labels: LabelOptions = LabelOptions()  # noqa: RUF009, since it is immutable

    def __post_init__(self) -> None:
        if not 0 <= self.max_drop <= _MAX_DROP_LIMIT:
            raise ValueError(
                f"--max-drop must be from 0 to {_MAX_DROP_LIMIT}, but is {self.max_drop}. AP runs from 0 to 1 here, so "
                "half a point is 0.005"
            )
        if self.split is not None and split_named(self.split) == "train":
            raise ValueError("--tune does not judge by training images, on which a model needs less than on new ones")
