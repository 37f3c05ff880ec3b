"""Export to ONNX, build TensorRT engines, and run either. Only exporting needs torch."""

from typing import TYPE_CHECKING

from roihead._lazy import lazy_names, moved_modules

if TYPE_CHECKING:
    from .graph.aoti import export_aoti
    from .graph.fallbacks import attach_fallbacks
    from .graph.onnx_file import export_onnx
    from .loading.sources import load_model
    from .runtime.predictor import Predictor
    from .trt.engine import build_engine
    from .trt.host import load_tensorrt
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "Predictor": ".runtime.predictor",
            "attach_fallbacks": ".graph.fallbacks",
            "build_engine": ".trt.engine",
            "export_aoti": ".graph.aoti",
            "export_onnx": ".graph.onnx_file",
            "load_model": ".loading.sources",
            "load_tensorrt": ".trt.host",
        },
    )

__all__ = ["Predictor", "attach_fallbacks", "build_engine", "export_aoti", "export_onnx", "load_model", "load_tensorrt"]

# The first release's `roihead` script imports these, as does its training example, which people copy.
moved_modules(
    __name__,
    {
        "cli": "roihead.cli",
        "coco": "roihead.data.coco",
        "files": "roihead._files",
        "image_files": "roihead.data.images",
        "masks": "roihead.export.runtime.masks",
        "metadata": "roihead.export.format.metadata",
        "sources": "roihead.export.loading.sources",
    },
)
