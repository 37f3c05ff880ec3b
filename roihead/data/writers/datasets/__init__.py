"""Data sets of confident detections, which a labelling tool imports to correct them and `roihead train` reads back."""

from .base import DatasetWriter
from .coco import CocoWriter
from .labelme import LabelMeWriter
from .voc import VocWriter
from .yolo import YoloWriter

__all__ = ["CocoWriter", "DatasetWriter", "LabelMeWriter", "VocWriter", "YoloWriter"]
