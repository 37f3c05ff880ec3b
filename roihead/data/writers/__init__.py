"""The forms in which `roihead detect` writes results. To add one, write its class and list it in `WRITERS`."""

from .coco import CocoResultsWriter
from .datasets import CocoWriter, DatasetWriter, LabelMeWriter, VocWriter, YoloWriter
from .dota import DotaWriter
from .geojson import GeoJsonWriter
from .label_image import LabelImageWriter
from .parquet import ParquetWriter
from .pictures import PictureWriter
from .protocol import LIMIT_COLUMN, ImageResult, ImageWriter, SummaryWriter, WriterSettings
from .table import TableWriter

__all__ = [
    "LIMIT_COLUMN",
    "WRITERS",
    "DatasetWriter",
    "ImageResult",
    "ImageWriter",
    "SummaryWriter",
    "WriterSettings",
    "optional_writers",
]

WRITERS: dict[str, type[ImageWriter] | type[SummaryWriter] | type[DatasetWriter]] = {
    "results": CocoResultsWriter,
    "pictures": PictureWriter,
    "geojson": GeoJsonWriter,
    "labels": LabelImageWriter,
    "csv": TableWriter,
    "parquet": ParquetWriter,
    "dota": DotaWriter,
    "coco": CocoWriter,
    "yolo": YoloWriter,
    "voc": VocWriter,
    "labelme": LabelMeWriter,
}


def optional_writers() -> list[str]:
    """Returns the names that `--save` takes. "results" and "pictures" are written without it."""
    return [name for name in WRITERS if name not in ("results", "pictures")]
