"""YOLO: a text file for each image, and a manifest or a list of classes. An image without a file is background."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...structures.dataset import UNUSED
from .builder import MISSING_IMAGE, DatasetBuilder, SplitSource
from .folder import CLASS_LIST_NAMES, Folder, PathKey, parent_of, stem_of
from .split_names import is_plain_split_name, one_split_each
from .yolo_manifest import Manifest, find_manifests, read_manifest
from .yolo_rows import RowReader, has_yolo_rows

NO_CLASS_NAMES = "no data.yaml, classes.txt or --classes names the classes of these YOLO labels"
_OBJECT_IN_OTHER_FORMAT = re.compile(b'<object>|"points"|"coordinates"')  # VOC's, LabelMe's or GeoJSON's
_ULTRALYTICS_RUN = re.compile("/runs/(detect|segment|pose|obb)/")  # has predictions, and pictures of them
_MASK_WORD = re.compile(r"^(masks?|labels?|seg|gt)[-_.]|[-_.](cp_masks|masks?|labels?|seg|gt)$")  # as in "a_mask"


def read(folder: Folder, builder: DatasetBuilder, manifest_files: Sequence[str] | None = None) -> bool:
    """Adds the folder's YOLO labels to the builder, and returns whether there were any.

    Args:
        manifest_files: the only manifests to follow. By default the folder's are found, and the labels that they do
            not speak for are read too.
    """
    reader = _Reader(folder, builder)
    manifests = [read_manifest(path) for path in manifest_files or find_manifests(folder)]
    with_splits = [manifest for manifest in manifests if any(manifest.entries.values())]
    for manifest in with_splits:
        reader.read_listed(manifest)
    if not manifest_files or not with_splits:
        reader.read_unlisted(manifests)
    reader.skip_labels_without_image()
    return bool(with_splits or builder.readings or builder.dataset.skipped)


class _Reader:
    def __init__(self, folder: Folder, builder: DatasetBuilder) -> None:
        self._folder = folder
        self._builder = builder
        self._images: set[str] = set()  # those that have been dealt with
        self._label_files: set[str] = set()
        self._split_by_label_folder: dict[str, str] = {}
        self._texts_by_folder: dict[str, list[str]] = defaultdict(list)
        for path in folder.files(".txt"):
            parent, _, name = path.rpartition("/")
            if name.lower() not in CLASS_LIST_NAMES:
                self._texts_by_folder[parent].append(path)
        self._texts = {path for paths in self._texts_by_folder.values() for path in paths}
        self._has_rows = functools.cache(lambda parent: any(map(has_yolo_rows, self._texts_by_folder[parent])))

    def read_listed(self, manifest: Manifest) -> None:
        """Adds the images that a manifest lists, unless a manifest further out has listed some of them."""
        builder = self._builder
        images_by_split: dict[str, list[str]] = defaultdict(list)
        absent = []
        for stated_split, entries in manifest.entries.items():
            split = self._folder.split_within(manifest.path, stated_split)
            for entry in entries:
                images = manifest.images_of(entry, self._folder)
                if not images:
                    absent.append((split, entry))
                images_by_split[split] += images
        splits = one_split_each(images_by_split)
        if not self._images.isdisjoint(splits):
            builder.skip(UNUSED, "another manifest lists its images", manifest.path)
            return
        for split, entry in absent:
            reason = f"{manifest.path} names a folder or a list that does not exist, or has no images"
            builder.skip(split if splits else UNUSED, reason, os.path.join(manifest.home, entry), entry)
        if not splits:
            builder.skip(UNUSED, "it lists no image that exists", manifest.path)
            return
        if not set(images_by_split.get("val", ())).isdisjoint(image for image in splits if splits[image] == "train"):
            builder.note(
                "Training images are listed for validation too, and count only as training images", manifest.path
            )
        builder.manifests.append(manifest.path)
        self._images.update(splits)

        labelled = {image: self._listed_label_file(image) for image in splits}
        names = self._names(manifest, next(filter(None, labelled.values()), manifest.path))
        if not names and any(labelled.values()):
            raise ValueError(f"{manifest.path} has no `names`, or names a file that does not exist. Give --classes")
        rows = self._start(names, manifest)
        for image, label_file in labelled.items():
            if not self._shows_labels(image, label_file):
                self._add(image, label_file, splits[image], SplitSource.MANIFEST, rows)
        rows.check_polygons()

    def read_unlisted(self, manifests: Sequence[Manifest]) -> None:
        """Adds the images that no manifest speaks for, from each folder where some have label files."""
        folder = self._folder
        homes = tuple(manifest.home for manifest in manifests if any(manifest.entries.values()))
        if folder.root in homes or not any(map(self._has_rows, self._texts_by_folder)):
            return
        files_by_image = {}
        for image in folder.images:
            if image in self._images or image.startswith(homes):
                continue
            if _ULTRALYTICS_RUN.search(image, len(folder.root) - 1):
                self._builder.skip(UNUSED, "the image is a result of Ultralytics", image)
            else:
                files = self._files_by_key(image)
                if not self._shows_labels(image, next(iter(files), "")):
                    files_by_image[image] = files

        readers: dict[str, RowReader | None] = {}  # by the folder of the label files. None stands for no class names
        labelled_folders = set()
        for image, files in files_by_image.items():
            for path in files:
                if parent_of(path) not in readers:
                    manifest = next((item for item in reversed(manifests) if path.startswith(item.home)), None)
                    names = self._names(manifest, path)
                    readers[parent_of(path)] = self._start(names, manifest) if names else None
                if readers[parent_of(path)]:
                    labelled_folders.add(parent_of(image))

        for image, files in files_by_image.items():
            if not files and parent_of(image) in labelled_folders:
                self._add(image, "", folder.split_of(image), SplitSource.FOLDER, None)
            for path in files:
                if rows := readers[parent_of(path)]:
                    self._add(image, path, folder.split_of(image) or folder.split_of(path), SplitSource.FOLDER, rows)
                else:
                    self._builder.skip(UNUSED, NO_CLASS_NAMES, path)
        for rows in filter(None, readers.values()):
            rows.check_polygons()

    def skip_labels_without_image(self) -> None:
        """Records the label files that lie among others that were read, and whose images are missing."""
        for parent, split in self._split_by_label_folder.items():
            for path in self._texts_by_folder.get(parent, ()):
                if path in self._label_files or is_plain_split_name(stem_of(path)) or not has_yolo_rows(path):
                    continue
                if self._folder.key(path) not in self._photograph_keys:
                    self._builder.skip(split, MISSING_IMAGE, path, f"the image of {path}")

    def _names(self, manifest: Manifest | None, label_file: str) -> Mapping[int, str]:
        """Returns the class names by index: a manifest's, or else those of --classes or of a list, or else numbers."""
        if manifest and manifest.names:
            return manifest.names
        names = self._builder.options.classes or self._builder.class_list(label_file)
        return dict(enumerate(names or map(str, range(manifest.class_count if manifest else 0))))

    def _start(self, names: Mapping[int, str], manifest: Manifest | None) -> RowReader:
        # YOLO counts classes from 0, and category ids count from 1.
        self._builder.add_categories((index + 1, name) for index, name in names.items())
        if manifest:
            self._builder.use(*manifest.files)
            self._builder.name_keypoints(manifest.keypoint_names, manifest.flip_indices, manifest.path)
        return RowReader(names, manifest.pose if manifest else None, self._builder)

    def _add(self, image: str, label_file: str, split: str, source: SplitSource, rows: RowReader | None) -> None:
        builder = self._builder
        if not label_file and builder.options.format and self._has_other_labels(image):
            builder.skip(UNUSED, "its labels are in another format than that of --format", image)
            return
        sample = builder.add_image(image, image, split, label_file=label_file, split_source=source)
        if label_file:
            self._label_files.add(label_file)
            self._split_by_label_folder[parent_of(label_file)] = split
        if sample and rows and label_file:
            sample.annotations.extend(rows.read(label_file, sample.size))

    def _listed_label_file(self, image: str) -> str:
        """Returns a listed image's label file: where Ultralytics looks, or beside the image, or elsewhere, or ""."""
        beside = f"{image.rpartition('.')[0]}.txt"
        before, images, after = beside.rpartition("/images/")
        in_labels = f"{before}/labels/{after}"
        if images and (in_labels in self._texts or os.path.isfile(in_labels)):
            return in_labels
        files = self._files_by_key(image) if image.startswith(self._folder.root) else []
        if beside in files or (beside not in self._texts and os.path.isfile(beside)):
            return beside
        return next(iter(files), "")

    def _files_by_key(self, image: str) -> list[str]:
        """Returns the text files of an image's name that are empty, or lie in a folder of YOLO labels."""
        files = self._texts_by_key.get(self._folder.key(image)) or self._texts_found_by_name.get(image, [])
        return [path for path in files if self._has_rows(parent_of(path)) or _is_empty(path)]

    def _shows_labels(self, image: str, label_file: str) -> bool:
        """Tells whether an image file is a mask or a drawing of labels, and no photograph."""
        folder = self._folder
        if not image.startswith(folder.root):
            return False
        if folder.shows_labels(image):
            return not label_file or folder.key(image) in self._photograph_keys
        if label_file:
            return False
        *folders, stem = folder.key(image)
        name = _MASK_WORD.sub("", stem)
        return name != stem and (*folders, name) in self._photograph_keys

    def _has_other_labels(self, image: str) -> bool:
        path = self._other_files_by_key.get(self._folder.key(image))
        return bool(path and _OBJECT_IN_OTHER_FORMAT.search(Path(path).read_bytes()))

    @functools.cached_property
    def _texts_by_key(self) -> dict[PathKey, list[str]]:
        texts = defaultdict(list)
        for paths in self._texts_by_folder.values():
            for path in paths:
                texts[self._folder.key(path)].append(path)
        return texts

    @functools.cached_property
    def _texts_found_by_name(self) -> dict[str, list[str]]:
        """The label files by their images, in a data set where none lies at its image's place, as in pics/ and txt/."""
        folder = self._folder
        paths = [path for parent, paths in self._texts_by_folder.items() if self._has_rows(parent) for path in paths]
        if any(folder.key(path) in self._photograph_keys for path in paths):
            return {}
        texts = defaultdict(list)
        for path in paths:
            images = folder.find_images(folder.relative_stem(path), path, folder.split_of(path))
            if len(images) == 1:
                texts[images[0]].append(path)
        return texts

    @functools.cached_property
    def _other_files_by_key(self) -> dict[PathKey, str]:
        return {self._folder.key(path): path for path in self._folder.files(".xml", ".json", ".geojson")}

    @functools.cached_property
    def _photograph_keys(self) -> set[PathKey]:
        return {self._folder.key(path) for path in self._folder.images if not self._folder.shows_labels(path)}


def _is_empty(path: str) -> bool:
    return os.path.isfile(path) and not Path(path).read_bytes().strip()
