"""Export to ONNX, build TensorRT engines, and run either. Only exporting needs torch."""

from typing import TYPE_CHECKING

from roihead._lazy import lazy_names

if TYPE_CHECKING:
    from .engine import build_engine
    from .fallbacks import attach_fallbacks
    from .onnx_file import export_onnx
    from .predictor import Predictor
    from .sources import load_model
    from .tensorrt_host import load_tensorrt
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "Predictor": ".predictor",
            "attach_fallbacks": ".fallbacks",
            "build_engine": ".engine",
            "export_onnx": ".onnx_file",
            "load_model": ".sources",
            "load_tensorrt": ".tensorrt_host",
        },
    )

__all__ = ["Predictor", "attach_fallbacks", "build_engine", "export_onnx", "load_model", "load_tensorrt"]
