"""The RoI head of two-stage detectors, on one set of kernels for PyTorch, ONNX Runtime and TensorRT."""

from typing import TYPE_CHECKING

from ._lazy import lazy_names
from ._native import library_path

if TYPE_CHECKING:
    from . import export, head, ops, rotated, structures
    from .converters import convert
    from .detector.build import build_detector
    from .evaluation.report import evaluate
    from .head import RoIHead
    from .models.saved.saving import save
    from .structures import Detections
    from .training.train import train
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "Detections": ".structures",
            "RoIHead": ".head",
            "build_detector": ".detector.build",
            "convert": ".converters",
            "evaluate": ".evaluation.report",
            "save": ".models.saved.saving",
            "train": ".training.train",
        },
        submodules=("export", "head", "ops", "rotated", "structures"),
    )

__all__ = [
    "Detections",
    "RoIHead",
    "build_detector",
    "convert",
    "evaluate",
    "export",
    "head",
    "library_path",
    "ops",
    "rotated",
    "save",
    "structures",
    "train",
]
__version__ = "0.2.0"
