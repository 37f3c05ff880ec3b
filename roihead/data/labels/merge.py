"""Makes one data set of what all readers found: each image once, in one split, with one set of labels."""

import os
from collections import defaultdict
from collections.abc import Mapping

from ...structures.dataset import NO_SPLIT, UNUSED, Dataset
from .agreement import agree, detail, with_fields_of, with_marks_of
from .builder import MISSING_IMAGE, DatasetBuilder, Reading, SplitSource, manifest_scope
from .folder import Folder, stem_of
from .split_lists import read_split_lists
from .split_names import one_split_each, winning_split


class Merger:
    """Merges the builders, which are given by the names of their formats.

    Attributes:
        used: the files that the data set comes from, once `merge` has run.
        reasons: why each of some other files is not used. A file in `used` may be here too, for one of its images.
    """

    def __init__(self, folder: Folder, builders: Mapping[str, DatasetBuilder]) -> None:
        self._folder = folder
        self._builders = builders
        self._result = DatasetBuilder(folder)
        self._scope = manifest_scope(builders.values())
        self._lists = read_split_lists(folder, self._scope)
        self.used = set(self._lists.files)
        self.reasons: dict[str, str] = {}

    def merge(self) -> Dataset:
        dataset = self._result.dataset
        left_out = {skipped.image_path for builder in self._builders.values() for skipped in builder.dataset.skipped}
        readings_by_image = self._readings_by_image()
        splits = self._splits(readings_by_image)
        formats = set()
        for image, readings in readings_by_image.items():
            split = splits[image]
            if split == UNUSED:
                reason = self.reason_of_manifest(image) or "no list of a split has the image"
                self.reasons.update(dict.fromkeys([image, *(reading.label_file for reading in readings)], reason))
                continue
            reading = readings[0] if len(readings) == 1 else self._choose(readings, split)
            if not reading.label_file and image in left_out:  # its labels were refused, so it is not background
                continue
            dataset.splits.setdefault(split, []).append(reading.sample)
            self.used.add(image)
            self.used.add(reading.label_file)
            if reading.label_file:
                formats.add(reading.format)
        used_formats = [name for name in self._builders if name in formats] or list(self._builders)
        self._collect_skipped(used_formats)
        self._describe(used_formats)
        return dataset

    def reason_of_manifest(self, path: str) -> str | None:
        """Returns why a file in a manifest's folder is not used, or None for a file elsewhere."""
        manifest = self._scope.manifest_above(path)
        return f"{manifest} describes its folder, and does not use it" if manifest else None

    def _readings_by_image(self) -> dict[str, list[Reading]]:
        readings = defaultdict(list)
        for builder in self._builders.values():
            for reading in builder.readings:
                readings[reading.sample.path].append(reading)
        for image, several in readings.items():
            if len(several) > 1:
                readings[image] = self._without_namesakes(several)
        return readings

    def _without_namesakes(self, readings: list[Reading]) -> list[Reading]:
        """Leaves out the readings that looked for their image in another split, if it has labels there."""
        own = [reading for reading in readings if not reading.is_from_other_split]
        if not any(reading.label_file and reading.split_source > SplitSource.FOLDER for reading in own):
            return readings
        for reading in readings:
            if reading.is_from_other_split and not agree(reading.sample.annotations, own[0].sample.annotations):
                name = os.path.basename(reading.sample.path)
                self._result.skip(reading.split, MISSING_IMAGE, os.path.join(self._folder.root, name), name)
        return own

    def _splits(self, readings_by_image: Mapping[str, list[Reading]]) -> dict[str, str]:
        """Returns each image's split, or `UNUSED`. A manifest decides, or else the lists, or else the folders."""
        splits = {}
        listed = defaultdict(list)
        for image, readings in readings_by_image.items():
            in_manifest = [reading.split for reading in readings if reading.split_source == SplitSource.MANIFEST]
            in_lists = [reading.split for reading in readings if reading.split_source == SplitSource.LIST]
            if image in self._lists.splits:
                in_lists.append(self._lists.splits[image])
            if in_manifest:
                splits[image] = in_manifest[0]
            elif self._scope.leaves_out(image, (reading.label_file for reading in readings)):
                splits[image] = UNUSED
            elif in_lists:
                for split in in_lists:
                    listed[split].append(image)
            else:
                split = self._folder.split_of(image) or winning_split([reading.split for reading in readings])
                is_unlisted = split in (NO_SPLIT, "train") and image.startswith(self._lists.closed_folders)
                splits[image] = UNUSED if is_unlisted else split
        return splits | one_split_each(listed)

    def _choose(self, readings: list[Reading], split: str) -> Reading:
        """Returns the reading of an image to go by. Raises if two conflict, and nothing decides."""
        labelled = [reading for reading in readings if reading.label_file] or readings[:1]
        candidates = [reading for reading in labelled if reading.split_source == SplitSource.MANIFEST]
        if not candidates:
            formats = dict.fromkeys(reading.format for reading in labelled)
            for name in formats:
                candidates += self._best_placed([reading for reading in labelled if reading.format == name], split)
        chosen = max(candidates, key=lambda reading: detail(reading.sample.annotations))
        annotations = chosen.sample.annotations
        for other in candidates:
            if other is chosen:
                continue
            if other.label_file == chosen.label_file:
                self._result.note("An image is listed twice, and only one entry counts", chosen.label_file)
            elif agree(chosen.sample.annotations, other.sample.annotations):
                annotations = with_marks_of(annotations, other.sample.annotations)
                annotations = with_fields_of(annotations, other.sample.annotations)
            else:
                raise _conflict(chosen, other)
        for other in labelled:
            reason = self.reason_of_manifest(other.label_file) or "other files label its images"
            self.reasons[other.label_file] = reason
        return chosen._replace(sample=chosen.sample._replace(annotations=annotations))

    def _best_placed(self, readings: list[Reading], split: str) -> list[Reading]:
        """Of one format's readings, returns those of the image's split, and of those the ones at the image's place."""
        image_key = self._folder.key(readings[0].sample.path)

        def rank(reading: Reading) -> tuple[bool, bool]:
            return reading.split == split, self._folder.key(reading.label_file) == image_key

        best = max(map(rank, readings))
        return [reading for reading in readings if rank(reading) == best]

    def _collect_skipped(self, formats: list[str]) -> None:
        """Takes over what the readers left out. Each file gets the split that is incomplete without it, if any is."""
        dataset = self._result.dataset
        listed = {stem_of(skipped.path): skipped.split for skipped in self._lists.missing}
        reported = set()
        for name, builder in self._builders.items():
            for skipped in builder.dataset.skipped:
                if skipped.image_path in self.used:  # by other labels
                    continue
                split = self._lists.splits.get(skipped.image_path or "", skipped.split)
                if skipped.reason == MISSING_IMAGE and stem_of(skipped.path) in listed:
                    reported.add(stem_of(skipped.path))
                    split = listed[stem_of(skipped.path)]
                is_overruled = not builder.manifests and self._scope.speaks_for(skipped.path)
                is_stray = name not in formats and (split == NO_SPLIT or split in dataset.splits)
                dataset.skipped.append(skipped._replace(split=UNUSED if is_overruled or is_stray else split))
        dataset.skipped += [skipped for skipped in self._lists.missing if stem_of(skipped.path) not in reported]
        dataset.skipped = list(dict.fromkeys(dataset.skipped))
        # A split whose images are all missing stays, so that no other is taken in its place.
        kept = ("train",) if self._scope.homes else ("train", "val")
        for split in {skipped.split for skipped in dataset.skipped}.intersection(kept):
            dataset.splits.setdefault(split, [])

    def _describe(self, formats: list[str]) -> None:
        """Takes the classes, the keypoints and the notes from the formats that are used."""
        result = self._result
        result.dataset.format = " and ".join(formats)
        notes = result.dataset.notes
        for name, builder in self._builders.items():
            if name not in formats and not builder.manifests:
                self.reasons = dict.fromkeys(builder.used, "no image is read through it") | self.reasons
                continue
            builder.angles.check()
            result.add_categories(builder.dataset.categories.items())
            result.name_keypoints(builder.dataset.keypoint_names, builder.dataset.flip_indices, f"the {name} labels")
            result.dataset.skeleton = result.dataset.skeleton or builder.dataset.skeleton
            self.used |= builder.used - self.reasons.keys()
            notes += [note for note in builder.dataset.notes if note.path in self.used or note.path not in self.reasons]
        result.dataset.notes = list(dict.fromkeys(notes))


def _conflict(first: Reading, second: Reading) -> ValueError:
    problem = f"{first.label_file} and {second.label_file} give {first.sample.path} different objects"
    if first.format == second.format:
        return ValueError(
            f"{problem}. Both are {first.format}, so --format cannot choose: remove one, or give the one to use as DATA"
        )
    return ValueError(f"{problem}. Choose between {first.format} and {second.format} with --format")
