"""Where the compiled libraries are."""

import sys
from pathlib import Path
from typing import Literal

# What to tell a user whose installation lacks the library for a runtime.
HOW_TO_GET = {
    "torch": "Install roihead again, in an environment where it builds against torch 2.11 or later.",
    "onnxruntime": "The build found no headers. Install roihead again with network access, or with ONNXRUNTIME_ROOT "
    "set to an unpacked ONNX Runtime release.",
    "tensorrt": "Install roihead again with nvcc on the PATH and TENSORRT_ROOT set to a folder that holds TensorRT's "
    "include/. Without the headers, the Python plugins serve `roihead engine` and Predictor.",
}


def find_library(stem: str) -> Path | None:
    """Returns the path of the package's lib`stem`.so, or None if it was not built."""
    # An editable install keeps the sources and the libraries in different folders of the package's path.
    for folder in sys.modules["roihead"].__path__:
        path = Path(folder, "lib", f"lib{stem}.so")
        if path.is_file():
            return path
    return None


def library_path(runtime: Literal["torch", "onnxruntime", "tensorrt"]) -> str:
    """Returns the path of the library that gives a runtime roihead's ops. Raises FileNotFoundError if not built."""
    if runtime not in HOW_TO_GET:
        raise ValueError(f"runtime must be one of {', '.join(HOW_TO_GET)}, not {runtime!r}")
    path = find_library(f"roihead_{runtime}")
    if path is None:
        raise FileNotFoundError(f"roihead was built without its {runtime} library. {HOW_TO_GET[runtime]}")
    return str(path)
