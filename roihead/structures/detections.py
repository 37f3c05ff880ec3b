"""One image's detections, as named columns."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._files import PathLike
from .arrays import DeviceArray
from .attributes import Attribute
from .bands import Bands
from .kinds import MASKS, Boxes, Kind, kind_named

if TYPE_CHECKING:
    from PIL import Image

BUILTIN_KINDS = {"boxes": "boxes", "keypoints": "points", "masks": "masks"}
BUILTIN_COLUMNS = ("boxes", "labels", "scores", "masks", "keypoints", "keypoints_scores")
CONFIDENT_SCORE = 0.5  # the default threshold for drawing
TRACK_COLUMN = "track_id"  # an object's id across frames, or a negative number if it has none


class Conventions(NamedTuple):
    """What drawing and converting a model's detections must know of the model."""

    pixel_format: Bands = Bands()
    aligned_masks: bool = False  # as in `roihead.ops.paste_masks`
    mask_threshold: float = 0.5
    skeleton: Sequence[Sequence[int]] | None = None  # the pairs of keypoints to join, counted from 0
    is_detectron2: bool = False
    attributes: Sequence[Attribute] = ()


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
        is_bgr: whether their image was an array with its channels in reverse.
        conventions: those of their model.
    """

    cut_score: float | None = None
    image_size: tuple[int, int] | None = None
    min_scores: Mapping[int, float] | None = None
    is_bgr = False
    conventions = Conventions()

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

    @property
    def attribute_columns(self) -> dict[str, str]:
        """The column of each of the model's attributes that these detections have, by the attribute's name."""
        return {item.name: item.column for item in self.conventions.attributes if item.column in self}

    def kind_of(self, name: str) -> Kind:
        return kind_named(self.kinds.get(name, "values"))

    def rows_of(self, name: str) -> Any:
        """Returns a column with a value for each row, also if it is one value for all, such as a file's name."""
        column = self[name]
        if np.isscalar(column):
            return [column] * len(self)
        if len(column) != len(self):
            raise ValueError(f"the column {name!r} has {len(column)} rows, but there are {len(self)} detections")
        return column

    def plot(
        self,
        image: Any,
        *,
        score_thresh: float | None = None,
        show: Sequence[str] | str = (),
        by_class: bool = False,
        font: PathLike | None = None,
        bgr: bool | None = None,
    ) -> "Image.Image":
        """Returns an RGB picture of the image's own size, with each object's outline, caption and keypoints.

        Args:
            image: the image of these detections, in any form that `Predictor` takes. It is not changed.
            score_thresh: the lowest score to draw. By default all rows are drawn, except that a call's whole result
                is drawn at the thresholds that its model stores.
            show: further columns to show in the captions, of one value for each object. Attributes always are.
            by_class: colours the objects by class. By default each has its own colour, or that of its `track_id`.
            font: a font file, for names in a script other than Latin, Greek or Cyrillic.
            bgr: whether an array has its channels in reverse. By default as the array that `Predictor` got.
        """
        from ..data.drawing import draw
        from ..data.user_images import open_to_draw

        self._require_on_host()
        min_score = self.min_scores if score_thresh is None else score_thresh
        return draw(
            open_to_draw(image, self, self.is_bgr if bgr is None else bgr),
            self if min_score is None else self.at_least(min_score),
            None if font is None else Path(font),
            full_size=True,
            columns=[show] if isinstance(show, str) else show,
            by_class=by_class,
        )

    def crops(self, image: Any) -> list[NDArray[Any]]:
        """Returns a copy of the pixels in each box, of at least one pixel. An oriented box is turned upright.

        The crops of an array have its dtype and its order of axes. Those of a file are [H, W, C], as its model sees it.
        """
        from ..data.user_images import crop_objects

        self._require_on_host()
        return crop_objects(image, self)

    def to_dicts(self) -> list[dict[str, Any]]:
        """Returns a dict of plain Python values for each object, with masks as COCO's run lengths."""
        from ..data.records import to_dicts

        self._require_on_host()
        return to_dicts(self)

    def to_json(self, indent: int | None = None) -> str:
        """Returns `to_dicts` as JSON."""
        return json.dumps(self.to_dicts(), indent=indent)

    def to_coco(self, image_id: Any = 0) -> list[dict[str, Any]]:
        """Returns COCO's results, ready for JSON. A category's id is its label."""
        from ..data.records import to_plain, with_rle_masks
        from ..data.writers.coco import coco_results
        from .dataset import Category

        self._require_on_host()
        categories = {
            label: Category(label, name) for label, name in zip(self.labels.tolist(), self.names, strict=True)
        }
        return coco_results(with_rle_masks(self), to_plain(image_id), categories, self.conventions.is_detectron2)

    def to_pandas(self) -> Any:
        """Returns a pandas DataFrame with a row for each object, and a column for each number of its box."""
        from ..data.records import to_pandas

        self._require_on_host()
        return to_pandas(self)

    def to_supervision(self) -> Any:
        """Returns a `supervision.Detections`. Names, keypoints and custom columns are in its `data`."""
        from ..data.records import to_supervision

        self._require_on_host()
        return to_supervision(self)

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
        if isinstance(self.rows_of(name), list | tuple):
            return [column[row] for row in rows.tolist()]
        return column[rows]

    def _require_on_host(self) -> None:
        if any(isinstance(column, DeviceArray) for column in self.values()):
            raise TypeError("these detections are on a GPU. To draw or convert them, leave out on_device=True")

    def _require_unpasted_masks(self) -> None:
        if self.mask_columns and self.mask_form != "unpasted":
            raise ValueError('pasted masks cannot follow their boxes. Ask for masks="unpasted"')


def class_name(class_names: Sequence[str] | None, label: int) -> str:
    """Returns the name of a label, or "label 3" where there is none."""
    if class_names and 0 <= label < len(class_names):
        return class_names[label]
    return f"label {label}"
