"""What a client must know about an exported model. It is stored as JSON, in the ONNX file and beside an engine."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Meta

from .._files import PathLike, read_text, require_file
from .._resize import code_of, resized_size
from ..upgrades import FORMAT_VERSION, UnsupportedFormatError
from .bands import Bands
from .limits import MAX_CLASSES, MAX_SIDE

ONNX_KEY = "roihead"
BUILT_IN_KINDS = {"boxes": "boxes", "keypoints": "points", "masks": "masks"}


Size = tuple[int, int]  # height and width

# People edit the metadata, and its numbers size allocations. So `Metadata.from_json` holds it to these types.
Count = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Sides = Annotated[list[Count], Meta(min_length=2, max_length=2)]


class Builder(TypedDict):
    name: Literal["tensorrt", "tensorrt_rtx"]
    version: str


class Port(TypedDict):
    dtype: str
    shape: list[str | Annotated[int, Meta(ge=-1, le=2**63 - 1)]]


class Signature(TypedDict):
    inputs: dict[str, Port]
    outputs: dict[str, Port]


@dataclass(frozen=True)
class Resize:
    """The shorter side becomes `min_size` unless the longer would pass `max_size`. docs/export.md has the rest."""

    min_size: Annotated[int, Meta(ge=0, le=2**63 - 1)]  # 0 keeps an image's size, and makes it format 2
    max_size: Count
    fixed_size: Sides | None  # a height and width that overrides both
    filter: Literal["bilinear", "pillow", "opencv"] = "bilinear"
    canvas: Sides | None = None  # the one padded height and width of a file, which an image shrinks further to fit
    rounding: Literal["down", "nearest", "detectron2"] = "down"

    def size_for(self, height: int, width: int) -> Size:
        return as_size(self.fixed_size) or resized_size(
            height, width, self.min_size, self.max_size, as_size(self.canvas), self.rounding
        )

    def op_attributes(
        self, size: Size | None, multiple: int, least: Size = (0, 0), bgr: bool = False, white: float = 255
    ) -> tuple[float, ...]:
        """Those of the op resize_frames: for `size` if it is known, and otherwise for this rule."""
        rule = (0, 0) if size else (self.min_size, min(self.max_size, MAX_SIDE))  # a huge max_size stands for none
        rounding, filter = code_of(self.rounding, "rounding"), code_of(self.filter, "filter")
        return *rule, rounding, *(size or (0, 0)), multiple, *least, filter, bgr, white


def as_size(sides: Sequence[int] | None) -> Size | None:
    return None if sides is None else (sides[0], sides[1])


@dataclass(frozen=True)
class Metadata:
    kind: Literal["detector", "head"]
    channels: Count  # of the images, or for a head of the features
    size_multiple: Count
    resize: Resize | None = None  # a detector's
    strides: list[Annotated[float, Meta(ge=2**-31, le=2**31)]] | None = None  # a head's
    class_names: list[str] | None = None  # by label
    paste: Literal["torchvision", "aligned"] | None = None  # if there are masks, as in roihead.ops.paste_masks
    num_classes: Annotated[int, Meta(ge=2)] | None = None  # with the background
    background: Annotated[int, Meta(ge=0, le=MAX_CLASSES)] = 0  # its label
    score_threshold: float | None = None  # the model's own, also where the file takes them as inputs
    iou_threshold: float | None = None
    max_detections: Count | None = None
    # The outputs of own branches that hold coordinates or masks, with their kinds as in roihead.head.Branch.
    output_kinds: dict[str, str] | None = None
    precision: Literal["float32", "float16", "int8"] = "float32"  # of the layers
    exact_frames: bool = False  # whether a file that takes frames resizes them by the very filter of `resize`
    max_proposals: Count | None = None
    tile: Annotated[int, Meta(ge=1, le=MAX_SIDE)] | None = None  # the side of the windows that it was trained on
    # Any of these makes it format 2. The last two are as in `Bands`.
    oriented: bool = False  # whether boxes have 5 numbers
    mask_threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    bands: Annotated[list[Count], Meta(min_length=1)] | None = None
    value_range: Annotated[list[float], Meta(min_length=2, max_length=2)] | None = None
    builder: Builder | None = None  # an engine's
    signature: Signature | None = None  # an engine's: that of its ONNX file, as `read_onnx` gives it
    # An engine's: the least, best and greatest size of each named axis.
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
        _ = self.pixel_format  # which checks itself

    @property
    def pixel_format(self) -> Bands:
        return Bands(self.channels, self.bands, self.value_range)

    @property
    def is_detectron2(self) -> bool:
        return self.resize is not None and self.resize.rounding == "detectron2"

    @property
    def kinds(self) -> dict[str, str]:
        """Those of the built-in outputs too."""
        return {**(self.output_kinds or {}), **BUILT_IN_KINDS, "boxes": "oriented" if self.oriented else "boxes"}

    def padded(self, size: Sequence[int]) -> Size:
        height, width = (-(-side // self.size_multiple) * self.size_multiple for side in size)
        return height, width

    def name_of(self, label: int) -> str:
        return self.class_names[label] if self.class_names and label < len(self.class_names) else f"label {label}"

    def to_json(self, indent: int | None = 2) -> str:
        is_first = (
            self.pixel_format.is_plain and self.mask_threshold == 0.5 and (not self.resize or self.resize.min_size)
        )
        version = 1 if is_first and not self.oriented and self.precision != "int8" else 2
        return json.dumps({"format": version, **dataclasses.asdict(self)}, indent=indent)

    @classmethod
    def from_json(cls, text: str | None, source: PathLike) -> "Metadata":
        if text is None:
            raise ValueError(f"{source} has no roihead metadata. Write it with `roihead export` or export_onnx")
        try:
            stored: dict[str, Any] = json.loads(text)
            version = stored["format"]
            if version in range(1, FORMAT_VERSION + 1):
                return msgspec.convert(stored, cls)  # which leaves out the keys that a later release added
        except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"the metadata of {source} is damaged: {cause}") from error
        raise UnsupportedFormatError(source, version)


def sidecar_path(engine: PathLike) -> Path:
    return Path(f"{engine}.json")


def is_engine(path: Path) -> bool:
    """Whether an exported model is an engine, and not an ONNX file. Raises if there is no such file."""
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
    """The ModelProto and its metadata, with the dtype and shape of each input and output as the `signature`."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(require_file(path), format="protobuf")
    except DecodeError as error:
        raise ValueError(f"{path} is not an ONNX file, or it is cut short. Copy or export it again") from error
    metadata = Metadata.from_json({entry.key: entry.value for entry in model.metadata_props}.get(ONNX_KEY), path)

    def describe(values: Any) -> dict[str, Port]:
        ports: dict[str, Port] = {}
        for name, tensor in ((value.name, value.type.tensor_type) for value in values):
            if tensor.elem_type not in onnx.helper.get_all_tensor_dtypes():
                raise ValueError(f"{path} has an input or an output of no known type. Export it again")
            shape = [size.dim_param or size.dim_value for size in tensor.shape.dim]
            ports[name] = {"dtype": onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, "shape": shape}
        return ports

    signature: Signature = {"inputs": describe(model.graph.input), "outputs": describe(model.graph.output)}
    return model, dataclasses.replace(metadata, signature=signature)
