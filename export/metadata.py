"""What a client must know about an exported model. It is stored as JSON, in the ONNX file and beside an engine."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .files import PathLike

FORMAT_VERSION = 1
ONNX_KEY = "roihead"


@dataclass(frozen=True)
class Resize:
    """The shorter side becomes `min_size` unless the longer would pass `max_size`, and sizes round down."""

    min_size: int
    max_size: int
    fixed_size: list[int] | None  # a height and width that overrides both
    filter: str = "bilinear"  # half-pixel centres, no antialiasing


@dataclass(frozen=True)
class Metadata:
    kind: str  # "detector" or "head"
    channels: int  # of the images, or for a head of the features
    size_multiple: int
    resize: Resize | None = None  # a detector's
    strides: list[float] | None = None  # a head's
    class_names: list[str] | None = None  # by label
    paste: str | None = None  # if there are masks: "torchvision" or "aligned", as in roihead.ops.paste_masks
    builder: dict[str, str] | None = None  # an engine's: the name and version of what built it

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=2)

    @classmethod
    def from_json(cls, text: str | None, source: PathLike) -> "Metadata":
        if text is None:
            raise ValueError(f"{source} has no roihead metadata. Write it with `roihead export` or export_onnx")
        try:
            stored: dict[str, Any] = json.loads(text)
            version = stored["format"]
            if version == FORMAT_VERSION:
                known = {field.name: stored[field.name] for field in dataclasses.fields(cls) if field.name in stored}
                known["resize"] = stored["resize"] and Resize(**stored["resize"])
                return cls(**known)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"the metadata of {source} is damaged: {error!r}") from error
        raise ValueError(f"{source} has format {version}, and this roihead reads {FORMAT_VERSION}. Upgrade roihead")


def sidecar_path(engine: PathLike) -> Path:
    return Path(f"{engine}.json")
