"""The settings of a model that takes encoded images. Its config.pbtxt holds them as JSON."""

from dataclasses import dataclass

from roihead.inference.tiles import DEFAULT_OVERLAP

from .uploads import DEFAULT_MAX_PIXELS


@dataclass(frozen=True)
class Settings:
    """How a bundled model reads and runs images. The fields without a comment are as in `Predictor`."""

    file: str = "model.onnx"  # the ONNX file or the engine, beside model.py
    max_pixels: int = DEFAULT_MAX_PIXELS  # of one image
    threads: int | None = None
    tile: int | None = None
    overlap: float = DEFAULT_OVERLAP
    bands: list[int] | None = None
    value_range: list[float] | None = None
