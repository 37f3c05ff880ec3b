"""What a client must know about an exported model. It is stored as JSON, in the ONNX file and beside an engine."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roihead._files import PathLike, read_text, require_file
from roihead._resize import code_of, resized_size

from .limits import MOST_SIDE
from .rules import check_fields

FORMAT_VERSION = 1
ONNX_KEY = "roihead"


Size = tuple[int, int]  # height and width


@dataclass(frozen=True)
class Resize:
    """The shorter side becomes `min_size` unless the longer would pass `max_size`. docs/export.md has the rest."""

    min_size: int
    max_size: int
    fixed_size: list[int] | None  # a height and width that overrides both
    filter: str = "bilinear"  # or "pillow" or "opencv"
    canvas: list[int] | None = None  # the one padded height and width of a file, which an image shrinks further to fit
    rounding: str = "down"  # or "nearest" or "detectron2"

    def __post_init__(self) -> None:
        check_fields(vars(self))

    def size_for(self, height: int, width: int) -> Size:
        return as_size(self.fixed_size) or resized_size(
            height, width, self.min_size, self.max_size, as_size(self.canvas), self.rounding
        )

    def op_attributes(
        self, size: Size | None, multiple: int, least: Size = (0, 0), bgr: bool = False, white: float = 255
    ) -> tuple[float, ...]:
        """Those of the op resize_frames: for `size` if it is known, and otherwise for this rule."""
        rule = (0, 0) if size else (self.min_size, min(self.max_size, MOST_SIDE))  # a huge max_size stands for none
        rounding, filter = code_of(self.rounding, "rounding"), code_of(self.filter, "filter")
        return *rule, rounding, *(size or (0, 0)), multiple, *least, filter, bgr, white


def as_size(sides: Sequence[int] | None) -> Size | None:
    return None if sides is None else (sides[0], sides[1])


@dataclass(frozen=True)
class Metadata:
    kind: str  # "detector" or "head"
    channels: int  # of the images, or for a head of the features
    size_multiple: int
    resize: Resize | None = None  # a detector's
    strides: list[float] | None = None  # a head's
    class_names: list[str] | None = None  # by label
    paste: str | None = None  # if there are masks: "torchvision" or "aligned", as in roihead.ops.paste_masks
    num_classes: int | None = None  # with the background
    background: int = 0  # its label
    score_threshold: float | None = None  # the model's own, also where the file takes them as inputs
    iou_threshold: float | None = None
    max_detections: int | None = None
    precision: str = "float32"  # of the layers
    exact_frames: bool = False  # whether a file that takes frames resizes them by the very filter of `resize`
    builder: dict[str, str] | None = None  # an engine's: the name and version of what built it
    signature: dict[str, Any] | None = None  # an engine's: that of its ONNX file, as `read_onnx` gives it
    profile: dict[str, list[int]] | None = None  # an engine's: the least, best and greatest size of each named axis

    def __post_init__(self) -> None:
        check_fields(vars(self))
        if isinstance(self.resize, Resize) != (self.kind == "detector"):
            raise ValueError("a detector has a resize rule, and a head has none")
        if self.class_names is not None and self.num_classes not in (None, len(self.class_names)):
            raise ValueError(
                f"got {len(self.class_names)} class names, but the model has {self.num_classes} classes with the "
                "background"
            )

    def padded(self, size: Sequence[int]) -> Size:
        height, width = (-(-side // self.size_multiple) * self.size_multiple for side in size)
        return height, width

    def name_of(self, label: int) -> str:
        return self.class_names[label] if self.class_names and label < len(self.class_names) else f"label {label}"

    def to_json(self, indent: int | None = 2) -> str:
        return json.dumps({"format": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=indent)

    @classmethod
    def from_json(cls, text: str | None, source: PathLike) -> "Metadata":
        if text is None:
            raise ValueError(f"{source} has no roihead metadata. Write it with `roihead export` or export_onnx")
        try:
            stored: dict[str, Any] = json.loads(text)
            version = stored["format"]
            if version == FORMAT_VERSION:
                stored["resize"] = stored["resize"] and Resize(**_known(Resize, stored["resize"]))
                return cls(**_known(cls, stored))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"the metadata of {source} is damaged: {cause}") from error
        raise OtherFormat(source, version)


def _known(kind: type, stored: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the keys that a later release added."""
    return {field.name: stored[field.name] for field in dataclasses.fields(kind) if field.name in stored}


class OtherFormat(ValueError):
    """A file that a later release wrote."""

    def __init__(self, source: PathLike, version: object) -> None:
        super().__init__(
            f"{source} has format {version!r:.20}, and this roihead reads {FORMAT_VERSION}. Upgrade roihead"
        )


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

    def describe(tensor: Any) -> dict[str, Any]:
        shape = [size.dim_param or size.dim_value for size in tensor.shape.dim]
        if tensor.elem_type not in onnx.helper.get_all_tensor_dtypes():
            raise ValueError(f"{path} has an input or an output of no known type. Export it again")
        return {"dtype": onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, "shape": shape}

    signature = {
        side: {value.name: describe(value.type.tensor_type) for value in values}
        for side, values in (("inputs", model.graph.input), ("outputs", model.graph.output))
    }
    return model, dataclasses.replace(metadata, signature=signature)
