"""Writes a model as a TorchScript file, for libtorch."""

from collections.abc import Sequence

import torch

from roihead._files import PathLike, replacing
from roihead.detector import Detector
from roihead.head import RoIHead

from ..format.metadata import ONNX_KEY
from .jobs import describe


def export_torchscript(model: Detector | RoIHead, path: PathLike, class_names: Sequence[str] | None) -> None:
    """The metadata is an extra file in the archive, under the same key as in ONNX."""
    with replacing(path) as draft:
        extras = {ONNX_KEY: describe(model, class_names).to_json()}
        torch.jit.save(torch.jit.script(model.cpu().eval()), draft, _extra_files=extras)
