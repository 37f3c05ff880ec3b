"""Lists every image and label file that a data set does not use, with the reason."""

from collections.abc import Iterator

from ...structures.dataset import UNUSED, Dataset, Skipped
from ..images.files import IMAGE_SUFFIXES
from .folder import Folder
from .merge import Merger
from .split_lists import LIST_SUFFIXES
from .yolo_manifest import MANIFEST_SUFFIXES

_LABEL_SUFFIXES = (".json", ".xml", ".csv", ".tsv", ".geojson", ".names", ".labels", *MANIFEST_SUFFIXES, *LIST_SUFFIXES)
# Other tools keep labels or images in these.
_UNREAD_SUFFIXES = (
    *(".jsonl", ".ndjson", ".manifest", ".tfrecord", ".record", ".parquet", ".xlsx", ".pbtxt"),
    *(".shp", ".gpkg", ".kml", ".roi", ".npy", ".npz", ".mat", ".h5", ".dcm", ".nii", ".exr", ".czi", ".nd2"),
    *(".mrxs", ".scn", ".vsi", ".lif", ".nrrd", ".mha", ".fits", ".jxl", ".psd", ".dng", ".cr2", ".nef", ".arw"),
)


def unused_files(folder: Folder, merger: Merger, dataset: Dataset, only_format: str | None) -> Iterator[Skipped]:
    """Yields the files that the data set neither uses nor has skipped already."""
    accounted = merger.used | {skipped.path for skipped in dataset.skipped}

    def reason_for_image(path: str) -> str:
        if folder.shows_labels(path):
            return "it shows labels, and is no photograph"
        return merger.reason_of_manifest(path) or "the image has no labels"

    def reason_for_labels(path: str) -> str:
        if only_format:
            return f"it holds no labels of the format {only_format}"
        return merger.reason_of_manifest(path) or "it holds no labels"

    groups = (
        (folder.images, reason_for_image),
        (folder.files(*_LABEL_SUFFIXES), reason_for_labels),
        (folder.files(*_UNREAD_SUFFIXES), lambda _: "roihead does not read files of its kind"),
    )
    for paths, reason_for in groups:
        for path in paths:
            if path not in accounted:
                yield Skipped(UNUSED, merger.reasons.get(path) or reason_for(path), path, path)
    for path in folder.own_outputs:
        if path not in accounted and path.lower().endswith((*IMAGE_SUFFIXES, *_LABEL_SUFFIXES)):
            yield Skipped(UNUSED, "the file is a result of roihead", path, path)
