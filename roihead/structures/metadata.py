"""What a client must know about an exported model. It is stored as JSON, in the ONNX file and beside an engine."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Meta

from .._files import PathLike, read_text, require_file
from .._numbers import round_up
from .._resize import option_code, resized_size
from ..upgrades import FORMAT_VERSION, UnsupportedFormatError
from .attributes import Attribute
from .bands import Bands
from .detections import BUILTIN_KINDS, Conventions, Detections, class_name
from .limits import MAX_CLASSES, MAX_SIDE
from .mask_forms import finish_masks
from .training_record import TrainingRecord

ONNX_KEY = "roihead"

Size = tuple[int, int]  # height and width

# People edit the metadata, and its numbers size allocations. So `Metadata.from_json` holds it to these types.
_MAX_INT64 = 2**63 - 1
Count = Annotated[int, Meta(ge=1, le=_MAX_INT64)]
Sides = Annotated[list[Count], Meta(min_length=2, max_length=2)]
Limb = Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=2, max_length=2)]  # two keypoints, from 0


class Builder(TypedDict):
    """The runtime that built an engine."""

    name: Literal["tensorrt", "tensorrt_rtx"]
    version: str


class Port(TypedDict):
    """An input or an output. A dynamic axis has a name in place of a size."""

    dtype: str
    shape: list[str | Annotated[int, Meta(ge=-1, le=_MAX_INT64)]]


class Signature(TypedDict):
    inputs: dict[str, Port]
    outputs: dict[str, Port]


@dataclass(frozen=True)
class Resize:
    """The shorter side becomes `min_size` unless the longer would pass `max_size`. See docs/export.md."""

    min_size: Annotated[int, Meta(ge=0, le=_MAX_INT64)]  # 0 keeps an image's size
    max_size: Count
    fixed_size: Sides | None  # a height and width that overrides both
    filter: Literal["bilinear", "pillow", "opencv"] = "bilinear"
    canvas: Sides | None = None  # the one padded height and width of a file, which an image shrinks further to fit
    rounding: Literal["down", "nearest", "detectron2"] = "down"

    def size_for(self, height: int, width: int) -> Size:
        """Returns the height and width that an image is resized to."""
        if self.fixed_size:
            return self.fixed_size[0], self.fixed_size[1]
        return resized_size(height, width, self.min_size, self.max_size, as_size(self.canvas), self.rounding)

    def op_attributes(
        self, size: Size | None, multiple: int, min_padded: Size = (0, 0), bgr: bool = False, white: float = 255
    ) -> tuple[float, ...]:
        """Returns the attributes of the op resize_frames, in the op's order.

        Args:
            size: the resized height and width, or None to let the op compute them by this rule. Whichever of the size
                and the rule's limits is not used is passed to the op as zeros.
            multiple: the padded height and width are multiples of this number.
            min_padded: the smallest padded height and width.
            bgr: whether to reverse the order of the channels.
            white: the value of white in the frames.
        """
        if size:
            limits = 0, 0
        else:
            limits = self.min_size, min(self.max_size, MAX_SIDE)  # a huge max_size stands for no limit
            size = 0, 0
        rounding = option_code(self.rounding, "rounding")
        filter = option_code(self.filter, "filter")
        return *limits, rounding, *size, multiple, *min_padded, filter, bgr, white


@dataclass(frozen=True)
class Tuning:
    """What `export --tune` did. The APs are on its validation images, by IoU type."""

    max_drop: Annotated[float, Meta(ge=0, le=1)]
    images: Count
    changes: list[str]  # in words. It is empty if nothing could be dropped
    source_proposals: Count
    max_objects: Count | None  # in an image or a tile: how many the fewer proposals leave room for
    source_ap: dict[str, Annotated[float, Meta(ge=0, le=1)]]
    ap: dict[str, Annotated[float, Meta(ge=0, le=1)]]


def as_size(sides: Sequence[int] | None) -> Size | None:
    """Converts a list of a height and a width to a tuple, and passes None through."""
    return None if sides is None else (sides[0], sides[1])


@dataclass(frozen=True)
class Metadata:
    """The keys of an exported model's metadata. docs/export.md explains each."""

    kind: Literal["detector", "head"]
    channels: Count  # the channels of a detector's images, or of a head's feature maps
    size_multiple: Count
    resize: Resize | None = None  # only a detector has a resize rule
    strides: list[Annotated[float, Meta(ge=2**-31, le=2**31)]] | None = None  # only a head has strides
    class_names: list[str] | None = None  # indexed by label
    # How masks are pasted, as in roihead.ops.paste_masks. It is None for a model without masks.
    paste: Literal["torchvision", "aligned"] | None = None
    num_classes: Annotated[int, Meta(ge=2)] | None = None  # this count includes the background
    background: Annotated[int, Meta(ge=0, le=MAX_CLASSES)] = 0  # the background's label
    score_threshold: float | None = None  # the model's, also where the file takes the thresholds as inputs
    iou_threshold: float | None = None
    nms_across_classes: bool | None = None
    max_detections: Count | None = None
    output_kinds: dict[str, str] | None = None  # the kind of each custom output that is not plain values
    precision: Literal["float32", "float16", "int8"] = "float32"  # the precision of the layers
    exact_frames: bool = False  # whether a file that takes frames resizes them with the filter of `resize`
    max_proposals: Count | None = None
    tile: Annotated[int, Meta(ge=1, le=MAX_SIDE)] | None = None  # the side of the crops that it was trained on
    oriented: bool = False
    mask_threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    bands: Annotated[list[Count], Meta(min_length=1)] | None = None
    value_range: Annotated[list[float], Meta(min_length=2, max_length=2)] | None = None
    trained_on: TrainingRecord | None = None  # only a model of `roihead train` has this
    # By label, the score threshold with the best F1 in validation. Only a model of `roihead train` has these.
    class_thresholds: list[Annotated[float, Meta(ge=0, le=1)]] | None = None
    skeleton: list[Limb] | None = None  # the pairs of keypoints that pictures join
    attributes: list[Attribute] | None = None  # the outputs that were learned from fields of the labels
    tuning: Tuning | None = None  # only a file of `export --tune` has this
    # Only for an engine. The profile has the minimum, optimal and maximum size of each named axis.
    builder: Builder | None = None
    signature: Signature | None = None
    profile: dict[str, Annotated[list[Count], Meta(min_length=3, max_length=3)]] | None = None

    def __post_init__(self) -> None:
        if (self.num_classes or 0) > MAX_CLASSES:
            raise ValueError(f"{self.num_classes:,} classes pass the limit of {MAX_CLASSES:,}")
        if isinstance(self.resize, Resize) != (self.kind == "detector"):
            raise ValueError("a detector has a resize rule, and a head has none")
        if self.class_names is not None and self.num_classes not in (None, len(self.class_names)):
            raise ValueError(
                f"got {len(self.class_names)} class names, but the model has {self.num_classes} classes with the "
                "background"
            )
        if self.class_thresholds is not None and self.num_classes != len(self.class_thresholds):
            raise ValueError(f"got {len(self.class_thresholds)} class thresholds for {self.num_classes} classes")
        Bands(self.channels, self.bands, self.value_range)  # raises if they do not fit together

    @property
    def pixel_format(self) -> Bands:
        return Bands(self.channels, self.bands, self.value_range)

    @property
    def is_detectron2(self) -> bool:
        return self.resize is not None and self.resize.rounding == "detectron2"

    @property
    def is_tuned(self) -> bool:
        """Whether tuning has changed the model, so that only its APs can be compared with its source's."""
        return self.tuning is not None and len(self.tuning.changes) > 0

    @property
    def kinds(self) -> dict[str, str]:
        """The name of each output's kind, with those of the built-in outputs."""
        return {**(self.output_kinds or {}), **BUILTIN_KINDS, "boxes": "oriented" if self.oriented else "boxes"}

    @property
    def format(self) -> int:
        """The lowest format number that can describe this model, so that older releases open it where they can."""
        keeps_image_size = self.resize is not None and self.resize.min_size == 0
        needs_format_2 = (
            self.oriented
            or self.precision == "int8"
            or self.mask_threshold != 0.5
            or not self.pixel_format.is_default
            or keeps_image_size
        )
        return 2 if needs_format_2 else 1

    def padded(self, size: Sequence[int]) -> Size:
        """Rounds a height and width up to `size_multiple`."""
        height, width = size
        return round_up(height, self.size_multiple), round_up(width, self.size_multiple)

    def name_of(self, label: int) -> str:
        return class_name(self.class_names, label)

    def make_detections(self, columns: Mapping[str, Any], mask_form: str) -> Detections:
        """Wraps one image's outputs, with what this model says about them. Attributes get their real values."""
        attributes = self.attributes or []
        decoded = {item.column: item.decode(columns[item.column]) for item in attributes if item.column in columns}
        detections = Detections({**columns, **decoded}, self.kinds, self.class_names, mask_form)
        detections.conventions = Conventions(
            self.pixel_format,
            self.paste == "aligned",
            self.mask_threshold,
            self.skeleton,
            self.is_detectron2,
            attributes,
        )
        return detections

    def paste_masks(self, detections: Detections, image_size: Sequence[int], form: str) -> Detections:
        """Turns unpasted masks into `form`, by this model's convention and threshold."""
        aligned = self.paste == "aligned"
        masks = {
            name: finish_masks(detections[name][:, 0], detections.boxes, image_size, aligned, form, self.mask_threshold)
            for name in detections.mask_columns
        }
        pasted = detections.with_columns(masks, form)
        pasted.image_size = image_size[0], image_size[1]
        return pasted

    def to_json(self, indent: int | None = 2) -> str:
        return json.dumps({"format": self.format, **dataclasses.asdict(self)}, indent=indent)

    @classmethod
    def from_json(cls, text: str | None, source: PathLike) -> "Metadata":
        """Parses and checks stored metadata. `text` is None if the file has none, and `source` is for messages."""
        if text is None:
            raise ValueError(f"{source} has no roihead metadata. Write it with `roihead export` or export_onnx")
        try:
            stored: dict[str, Any] = json.loads(text)
            version = stored["format"]
            if version in range(1, FORMAT_VERSION + 1):
                # `convert` leaves out any keys that a later release added.
                return msgspec.convert(stored, cls)
        except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"the metadata of {source} is damaged: {cause}") from error
        raise UnsupportedFormatError(source, version)


def sidecar_path(engine: PathLike) -> Path:
    """Returns the path of the JSON file that holds an engine's metadata."""
    return Path(f"{engine}.json")


def is_engine(path: Path) -> bool:
    """Tells whether an exported model is an engine. Raises if there is no such file."""
    suffix = require_file(path).suffix.lower()
    return suffix in (".engine", ".plan", ".trt") or (suffix != ".onnx" and sidecar_path(path).exists())


def read_sidecar(engine: Path) -> Metadata:
    sidecar = sidecar_path(engine)
    if not sidecar.is_file():
        raise FileNotFoundError(f"{sidecar} is missing. `roihead engine` writes it, and it travels with the engine")
    metadata = Metadata.from_json(read_text(sidecar), sidecar)
    if metadata.builder is None:
        raise ValueError(f"{sidecar} does not describe an engine. Build it again with `roihead engine`")
    return metadata


def read_onnx(path: PathLike) -> tuple[Any, Metadata]:
    """Returns the ModelProto and its metadata, with the dtype and shape of each input and output as the `signature`."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(require_file(path), format="protobuf")
    except DecodeError as error:
        raise ValueError(f"{path} is not an ONNX file, or it is cut short. Copy or export it again") from error
    properties = {entry.key: entry.value for entry in model.metadata_props}
    metadata = Metadata.from_json(properties.get(ONNX_KEY), path)

    def describe(value: onnx.ValueInfoProto) -> Port:
        tensor = value.type.tensor_type
        if tensor.elem_type not in onnx.helper.get_all_tensor_dtypes():
            raise ValueError(f"{path} has an input or an output of no known type. Export it again")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        return {"dtype": dtype, "shape": [axis.dim_param or axis.dim_value for axis in tensor.shape.dim]}

    signature: Signature = {
        "inputs": {value.name: describe(value) for value in model.graph.input},
        "outputs": {value.name: describe(value) for value in model.graph.output},
    }
    return model, dataclasses.replace(metadata, signature=signature)
