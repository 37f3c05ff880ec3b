"""One image's detections, as named columns."""

from collections.abc import Mapping, Sequence
from typing import Any, cast, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .arrays import DeviceArray
from .kinds import MASKS, Boxes, Kind, kind_named

BUILTIN_KINDS = {"boxes": "boxes", "keypoints": "points", "masks": "masks"}
BUILTIN_COLUMNS = ("boxes", "labels", "scores", "masks", "keypoints", "keypoints_scores")
CONFIDENT_SCORE = 0.5  # the default threshold for drawing


class Detections(dict[str, Any]):
    """One image's detections: a dict of columns, each with one row for every detection.

    It behaves as a pandas DataFrame does. A name gives a column, as `detections["boxes"]` or `detections.boxes`, and
    iteration gives the names. A mask, indices or a slice give those rows, and `len` counts the rows.

    Args:
        columns: `boxes` and `labels`, and usually `scores` and more.
        kinds: the name of each column's kind, from `roihead.structures.KINDS`. Any other column holds plain values.
        class_names: the name of each class, indexed by label.
        mask_form: the form of the columns that hold masks, as in `Predictor`.

    Attributes:
        cut_score: if the image or one of its tiles filled the model's limit on detections, the highest score that a
            detection which did not fit can have had. Otherwise None.
        image_size: the height and width of their image, if that is known.
        min_scores: by label, the lowest score that `plot` draws by default. Rows that were selected have none.
        skeleton: the pairs of keypoints that pictures join, counted from 0.
        paste_aligned, mask_threshold: how the model's masks are pasted, and where they become binary.
    """

    cut_score: float | None = None
    image_size: tuple[int, int] | None = None
    min_scores: Mapping[int, float] | None = None
    skeleton: Sequence[Sequence[int]] | None = None
    paste_aligned = False
    mask_threshold = 0.5

    def __init__(
        self,
        columns: Mapping[str, Any],
        kinds: Mapping[str, str] = BUILTIN_KINDS,
        class_names: Sequence[str] | None = None,
        mask_form: str = "float",
    ) -> None:
        super().__init__(columns)
        self.kinds = kinds
        self.class_names = class_names
        self.mask_form = mask_form

    def __len__(self) -> int:
        return len(self.get("boxes", ()))

    @overload
    def __getitem__(self, key: str) -> Any: ...

    @overload
    def __getitem__(self, key: ArrayLike | slice) -> "Detections": ...

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return super().__getitem__(key)
        if not isinstance(key, slice) and np.size(key) == 0:
            key = slice(0)  # NumPy gives an empty list a float dtype, and then refuses it as an index
        rows = np.atleast_1d(np.arange(len(self))[key])
        selected = self.with_columns({name: self._select_rows(name, rows) for name in self})
        selected.min_scores = None
        return selected

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(f"these detections have no column {name!r}. They have {', '.join(self)}")

    def __repr__(self) -> str:
        return f"Detections({super().__repr__()})"

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [class_name(self.class_names, label) for label in self["labels"].tolist()]

    @property
    def box_kind(self) -> Boxes:
        """The kind of `boxes`, which gives their corners whether they are upright or oriented."""
        return cast(Boxes, self.kind_of("boxes"))

    @property
    def is_oriented(self) -> bool:
        return self.kinds["boxes"] == "oriented"

    @property
    def mask_columns(self) -> list[str]:
        return [name for name in self if self.kind_of(name) is MASKS]

    def kind_of(self, name: str) -> Kind:
        return kind_named(self.kinds.get(name, "values"))

    def copy(self) -> "Detections":
        return self.with_columns({})

    def with_columns(self, columns: Mapping[str, Any], mask_form: str | None = None) -> "Detections":
        """Returns a shallow copy in which these columns are added or replaced."""
        detections = Detections({**self, **columns})
        vars(detections).update(vars(self), mask_form=mask_form or self.mask_form)
        return detections

    def at_least(self, min_score: float | Mapping[int, float]) -> "Detections":
        """Returns the rows with at least this score, or their label's. A label that has none is kept."""
        if isinstance(min_score, Mapping):
            min_scores = [min_score.get(label, 0) for label in self["labels"].tolist()]
        else:
            min_scores = [min_score]
        return self[np.flatnonzero(self["scores"].astype(float) >= np.array(min_scores))]

    def fills_limit(self, min_score: float | Mapping[int, float] = CONFIDENT_SCORE) -> bool:
        """Tells whether objects with at least this score may be missing, since the model's limit was full of such."""
        if isinstance(min_score, Mapping):
            min_score = min(min_score.values(), default=CONFIDENT_SCORE)
        return self.cut_score is not None and self.cut_score >= min_score

    def scale(self, x: float, y: float) -> "Detections":
        """Returns these detections on an image that is stretched by the factors `x` and `y`."""
        self._require_unpasted_masks()
        return self._moved({name: self.kind_of(name).scale(column, x, y) for name, column in self.items()})

    def shift(self, x: float, y: float) -> "Detections":
        """Returns these detections moved by `x` and `y` pixels."""
        self._require_unpasted_masks()
        return self._moved({name: self.kind_of(name).shift(column, x, y) for name, column in self.items()})

    @staticmethod
    def concatenate(parts: Sequence["Detections"]) -> "Detections":
        """Returns the rows of all `parts` in order. They must have the same columns."""
        if not parts:
            raise ValueError("there are no detections to concatenate")
        first = parts[0]
        if any(part.keys() != first.keys() or part.mask_form != first.mask_form for part in parts):
            raise ValueError("detections can be concatenated only if they have the same columns and form of masks")
        if first.mask_columns and first.mask_form == "labels":
            raise ValueError('label images cannot be concatenated. Ask for masks="rle"')
        columns: dict[str, Any] = {}
        for name, column in first.items():
            if isinstance(column, list):
                columns[name] = [row for part in parts for row in part[name]]
            else:
                columns[name] = np.concatenate([part[name] for part in parts])
        return first.with_columns(columns)

    def _moved(self, columns: Mapping[str, Any]) -> "Detections":
        """Returns a copy with these columns, which lie on another image."""
        moved = self.with_columns(columns)
        moved.image_size = None
        return moved

    def _select_rows(self, name: str, rows: NDArray[np.intp]) -> Any:
        column = self[name]
        if isinstance(column, DeviceArray):
            raise TypeError("these detections are on a GPU. Take each column with torch.from_dlpack, and select there")
        if self.mask_form == "labels" and self.kind_of(name) is MASKS:
            # A label image holds row + 1 in each object's pixels. Renumber the selected rows, and erase the others.
            new_numbers = np.zeros(len(self) + 1, column.dtype)
            new_numbers[rows + 1] = np.arange(1, len(rows) + 1)
            return new_numbers[column]
        if np.isscalar(column):  # such as a file name that the user has added
            return column
        if len(column) != len(self):
            raise ValueError(f"the column {name!r} has {len(column)} rows, but there are {len(self)} detections")
        if isinstance(column, list | tuple):
            return [column[row] for row in rows.tolist()]
        return column[rows]

    def _require_unpasted_masks(self) -> None:
        if self.mask_columns and self.mask_form != "unpasted":
            raise ValueError('pasted masks cannot follow their boxes. Ask for masks="unpasted"')


def class_name(class_names: Sequence[str] | None, label: int) -> str:
    """Returns the name of a label, or "label 3" where there is none."""
    if class_names and 0 <= label < len(class_names):
        return class_names[label]
    return f"label {label}"
