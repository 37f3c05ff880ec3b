"""Export to ONNX, build TensorRT engines, and run either. Only exporting needs torch."""

from typing import TYPE_CHECKING

from roihead._lazy import lazy_names

if TYPE_CHECKING:
    from roihead.inference.predictor import Predictor
    from roihead.inference.tensorrt.loading import load_tensorrt
    from roihead.models.sources import load_model

    from .graph.aoti import export_aoti
    from .graph.fallbacks import attach_fallbacks
    from .graph.onnx_file import export_onnx
    from .trt.engine import build_engine
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "Predictor": "roihead.inference.predictor",
            "attach_fallbacks": ".graph.fallbacks",
            "build_engine": ".trt.engine",
            "export_aoti": ".graph.aoti",
            "export_onnx": ".graph.onnx_file",
            "load_model": "roihead.models.sources",
            "load_tensorrt": "roihead.inference.tensorrt.loading",
        },
    )

__all__ = ["Predictor", "attach_fallbacks", "build_engine", "export_aoti", "export_onnx", "load_model", "load_tensorrt"]
