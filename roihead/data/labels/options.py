"""What a user may say about labels that their files leave open."""

from collections.abc import Sequence
from dataclasses import dataclass

from .angles import ANGLE_UNITS

# What `--format` calls each format. The folder of a data set that `detect` writes has the same name.
FORMAT_NAMES = ("coco", "dota", "yolo", "voc", "labelme", "cvat", "geojson", "csv", "masks")


@dataclass(frozen=True)
class LabelOptions:
    """The flags `--format`, `--angles` and `--classes`. None leaves the matter to the files.

    Attributes:
        format: the only format to read, of `FORMAT_NAMES`.
        angles: the unit of the angles in the label files.
        classes: the class names for labels that have none.
    """

    format: str | None = None
    angles: str | None = None
    classes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMAT_NAMES):
            raise ValueError(f"format must be one of {', '.join(FORMAT_NAMES)}, not {self.format!r}")
        if self.angles not in (None, *ANGLE_UNITS):
            raise ValueError(f"angles must be {' or '.join(ANGLE_UNITS)}, not {self.angles!r}")
        if self.classes is not None and (isinstance(self.classes, str) or not self.classes or not all(self.classes)):
            raise ValueError(f"classes must be a list of names, not {self.classes!r}")
