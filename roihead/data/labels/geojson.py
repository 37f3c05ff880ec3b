"""GeoJSON from QuPath, QGIS or `detect`: a file for each image, or one layer for all the rasters that it lies on."""

import re
from typing import NamedTuple

import numpy as np
import shapely

from ...structures.dataset import UNUSED, Sample, list_some
from ...structures.metadata import Size
from ..images import read_size
from ..images.geo import GeoTransform, read_geo_transform
from .builder import DatasetBuilder, check_annotation
from .class_spelling import ClassNamer
from .folder import Folder
from .geojson_coordinates import Areas, Layer, cut_to_image, to_pixels
from .geojson_file import Feature, GeoJsonFile
from .mask_files import is_label_image
from .polygons import is_upright_rectangle, polygon_object
from .sniffing import read_head

_TELLING_TYPE = re.compile(r'"type"\s*:\s*"Feature(Collection)?"')
_NAME_ENDING = re.compile(r"(?i)[-_. ](annotations?|labels?|objects|detections)$")


class _Labels(NamedTuple):
    """The features of a file that lie in one image."""

    file: GeoJsonFile
    sample: Sample
    features: list[Feature]
    areas: Areas  # in the image's pixels


def read(folder: Folder, builder: DatasetBuilder) -> bool:
    """Adds the folder's GeoJSON files to the builder, and returns whether there were any."""
    paths = [path for path in folder.files(".geojson", ".json") if _is_geojson(path, builder)]
    images = {path: _find_image(path, folder) for path in paths}
    labels = []
    for path, image in images.items():
        if image:
            labels += _read_for_image(GeoJsonFile(path), image, folder, builder)
    has_files = any(images.values())
    layers = [path for path in paths if not images[path]]
    # Among other labels, a file that is named after no image is more likely a map of the area than labels.
    if layers and (has_files or _has_other_labels(folder, builder)):
        for path in layers:
            builder.skip(UNUSED, "no image has its name", path)
    elif layers:
        has_files = True
        labels = _read_layers(layers, folder, builder)
    if has_files:
        _add_objects(labels, builder)
        builder.finish_per_image_format(folder)
    return has_files


def _is_geojson(path: str, builder: DatasetBuilder) -> bool:
    if path.lower().endswith(".geojson"):
        return True
    if builder.is_labelled_elsewhere(path):
        return False
    head, _ = read_head(path)
    # A STAC item is a feature too: the footprint of the image beside it.
    return bool(_TELLING_TYPE.search(head)) and '"stac_version"' not in head


def _find_image(path: str, folder: Folder) -> str | None:
    """QuPath names a file a.geojson or a.ome.tif.geojson, for the image a.ome.tif."""
    stem = folder.relative_stem(path)
    names = dict.fromkeys([stem, f"{stem}.ome.tif", _NAME_ENDING.sub("", stem)])
    return next(filter(None, (folder.find_image(name, path, folder.split_of(path)) for name in names)), None)


def _read_for_image(file: GeoJsonFile, image: str, folder: Folder, builder: DatasetBuilder) -> list[_Labels]:
    sample = builder.add_image(image, image, folder.split_of(file.path), label_file=file.path)
    if sample is None:
        return []
    try:
        areas = to_pixels(file, read_geo_transform(image), sample.size)
    except ValueError as error:
        raise ValueError(f"{file.path} cannot be laid on {image}: {error}") from error
    inside = cut_to_image(areas, sample.size)
    is_kept = ~shapely.is_empty(inside) | shapely.is_empty(areas)
    if not is_kept.all():
        builder.note("Features outside their image are left out", file.path)
    features = [file.features[index] for index in np.flatnonzero(is_kept)]
    return [_Labels(file, sample, features, inside[is_kept])]


def _has_other_labels(folder: Folder, builder: DatasetBuilder) -> bool:
    if builder.options.format == "geojson":
        return False
    return any(builder.is_labelled_elsewhere(path) or is_label_image(folder.relative(path)) for path in folder.images)


def _read_layers(paths: list[str], folder: Folder, builder: DatasetBuilder) -> list[_Labels]:
    """Reads files that are named after no image."""
    images = [image for image in folder.images if not is_label_image(folder.relative(image))]
    if len(images) == len(paths) == 1:
        return _read_for_image(GeoJsonFile(paths[0]), images[0], folder, builder)
    rasters = {}
    for image in images:
        try:
            place = read_geo_transform(image)
            if place:
                rasters[image] = place, read_size(image)[0]
        except (ValueError, OSError) as error:
            raise ValueError(f"{paths[0]} cannot be laid on {image}: {error}") from error
    return [labels for path in paths for labels in _read_layer(GeoJsonFile(path), rasters, folder, builder)]


def _read_layer(
    file: GeoJsonFile, rasters: dict[str, tuple[GeoTransform, Size]], folder: Folder, builder: DatasetBuilder
) -> list[_Labels]:
    """Gives each feature to the rasters that it lies on. A raster with none may not have been labelled yet."""
    split = folder.split_of_file(file.path)
    layer = Layer(file)
    labels = []
    is_used = np.zeros(len(file.features), bool)
    for image, (place, size) in rasters.items():
        if split and folder.split_of(image) not in ("", split):
            continue
        try:
            indices, areas = layer.on_raster(place, size)
        except ValueError as error:
            raise ValueError(f"{file.path} cannot be laid on {image}: {error}") from error
        if len(indices) == 0:
            continue
        is_used[indices] = True
        sample = builder.add_image(image, image, split or folder.split_of(image), label_file=file.path)
        if sample:
            labels.append(_Labels(file, sample, [file.features[index] for index in indices], areas))
    if not is_used.any():
        builder.skip(UNUSED, "no image has its name, and none of its polygons lies on a raster", file.path)
    elif not is_used.all():
        builder.note("Features that are no polygons, or that lie on no raster, are left out", file.path)
    return labels


def _add_objects(labels: list[_Labels], builder: DatasetBuilder) -> None:
    """Adds the objects. Whether they have classes, and whether they are boxes, is decided for all files at once."""
    files = list({id(item.file): item.file for item in labels}.values())
    regions = {id(file): file.regions() for file in files}
    objects = []
    for item in labels:
        for feature, area in zip(item.features, item.areas, strict=True):
            if feature.number in regions[id(item.file)]:
                builder.note("QuPath's regions, tiles and cores are no objects", item.file.path)
            elif area.is_empty:
                builder.skip_shape(item.sample, feature.geometry_type, item.file.path)
            else:
                objects.append((item, feature, area))
    classes = builder.options.classes
    namer = ClassNamer(classes)
    has_classes = any(feature.class_name and not feature.has_ignored_class for _, feature, _ in objects)
    are_boxes = all(is_upright_rectangle(area) for _, feature, area in objects if not feature.is_ignored)
    use_names = not has_classes and not classes and _choose_names(files)
    for item, feature, area in objects:
        name = feature.class_name or (feature.plain_name if use_names else "")
        is_unclassified = not name and (has_classes or use_names) and not (classes and len(classes) == 1)
        if is_unclassified:
            builder.note("Features with no class are ignored, unless --classes names it", item.file.path)
        try:
            name = "unclassified" if is_unclassified else namer.name(name)
            annotation = polygon_object(name, area, feature.is_ignored or is_unclassified)
            check_annotation(annotation, item.sample.size)
        except ValueError as error:
            raise ValueError(f"feature {feature.number} of {item.file.path} cannot be read: {error}") from error
        if are_boxes and is_upright_rectangle(area):
            annotation = annotation._replace(segmentation=None)
        if builder.keeps_fields:
            annotation = annotation._replace(attributes=item.file.further_fields(feature))
        item.sample.annotations.append(annotation)


def _choose_names(files: list[GeoJsonFile]) -> bool:
    """Tells whether `name` holds the class of features that have no other. Raises if another property may hold it."""
    if any(feature.plain_name for file in files for feature in file.features):
        return True
    for file in files:
        candidates = file.varying_text_properties()
        if candidates:
            raise ValueError(
                f"the features of {file.path} have no `class`, but have {list_some(candidates)}. Rename the property "
                "that holds the class, or give --classes NAME if all are of one class"
            )
    return False
