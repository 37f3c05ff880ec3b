"""`roihead train`: from labelled images to a run folder with a checkpoint and an ONNX file."""

from .job import train

__all__ = ["train"]
