"""Runs a command's images in this process, in worker processes, or on a Dask cluster, with the same results."""

from .detector import DetectedImage, ImageDetector
from .pool import WorkerError
from .tasks import Files, portable

__all__ = ["DetectedImage", "Files", "ImageDetector", "WorkerError", "portable"]
