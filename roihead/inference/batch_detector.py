"""`roihead detect`: from image and video files to results and pictures."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._addresses import Address
from .._files import DISK_FULL
from .._output_folder import OutputFolder
from ..data.categories import ClassMap, match_categories
from ..data.images.files import IMAGE_SUFFIXES
from ..data.images.geo import PlaceError, read_geo_transform
from ..data.sample_reader import cause_of, print_problem
from ..data.video import Video
from ..data.writers import (
    LIMIT_COLUMN,
    WRITERS,
    DatasetWriter,
    ImageResult,
    ImageWriter,
    SummaryWriter,
    WriterSettings,
    optional_writers,
)
from ..structures.dataset import Category, Dataset, Sample
from ..structures.detections import Detections
from ..structures.metadata import Metadata
from .detect_inputs import find_inputs
from .image_outputs import WRITER_ERRORS, ImageOutputs
from .input_checks import describe_full
from .journal import Entry, Journal, Key
from .output_names import flat_stems, short_stems
from .predictor import Predictor
from .tile_journal import JournalTileLog
from .video_detector import VideoDetector, VideoTotals
from .video_inputs import check_tracking, check_video, name_addresses
from .workers import DetectedImage, ImageDetector


@dataclass(frozen=True)
class DetectConfig:
    """What to write.

    Attributes:
        writers: the outputs to write, as names from `WRITERS`.
        min_score: the lowest score of a detection that is drawn or measured, or that counts towards the model's limit.
            It is one number, or one for each label.
        font: a font file for the class names in pictures, or None for the default.
        coco: a COCO file. Only the images that it lists are run, and its image and category ids are written.
        class_map: how the model's classes pair with that file's, where their names differ.
        is_range_given: whether the user has stated black and white, so that the values need no check.
        resume: goes on from the journal of an earlier job, if there is one.
        threads: how many the video encoder may use, or None to let it choose.
        track: gives each object in a video an id.
        workers, scheduler: who runs the images, as in `ImageDetector`. Videos run in this process.
    """

    writers: Sequence[str]
    min_score: float | Mapping[int, float]
    font: Path | None
    coco: Path | None
    class_map: ClassMap | None
    is_range_given: bool
    resume: bool
    threads: int | None
    track: bool = False
    workers: int | None = None
    scheduler: str | None = None


@dataclass
class DetectReport:
    """Counts what a job has done."""

    images: int = 0
    frames: int = 0
    detections: int = 0
    resumed: int = 0  # images that an earlier run had finished
    skipped: int = 0  # inputs that could not be run
    unwritten: int = 0  # files that could not be written
    full: int = 0  # images and frames whose confident detections fill the model's limit


class BatchDetector:
    """Runs a predictor, whose masks must be "rle", on many files.

    Each result goes into the journal at once, so that a resumed job runs only what is missing or has failed.
    """

    def __init__(
        self,
        predictor: Predictor,
        inputs: Sequence[Path | Address],
        config: DetectConfig,
        folder: OutputFolder,
        journal: Journal,
    ) -> None:
        self.predictor = predictor
        self.config = config
        self.folder = folder
        self.journal = journal
        self.report = DetectReport()
        metadata = predictor.metadata
        paths = [source for source in inputs if isinstance(source, Path)]
        addresses = [source for source in inputs if isinstance(source, Address)]
        dataset, self.images, self.videos = find_inputs(paths, config.coco, folder)
        self.addresses = name_addresses(addresses, [key.stem for key in self.videos.values()])
        if config.track:
            check_tracking(has_videos=bool(self.videos or self.addresses))
        self.samples = dataset.samples()
        self._saved_forms = [name for name in config.writers if name in optional_writers()]
        if self._saved_forms and not self.images and (self.videos or self.addresses):
            raise ValueError(
                f"--save {' '.join(self._saved_forms)} is for images, and there are only videos. Leave it out: a "
                "video's detections are written as JSON lines"
            )

        categories = _categories(metadata, dataset if config.coco else None, config.class_map)
        self.settings = WriterSettings(
            categories, config.min_score, config.font, bool(metadata.tile), metadata.is_detectron2
        )
        writers = {name: WRITERS[name](self.settings) for name in config.writers}
        image_writers = {name: writer for name, writer in writers.items() if isinstance(writer, ImageWriter)}
        self.outputs = ImageOutputs(metadata, self.settings, image_writers)
        self.summary_writers = [writer for writer in writers.values() if isinstance(writer, SummaryWriter)]
        self.dataset_writers = {name: writer for name, writer in writers.items() if isinstance(writer, DatasetWriter)}
        self.video_detector = VideoDetector(
            predictor,
            folder,
            journal,
            self.settings,
            self.outputs.to_detections,
            "pictures" in writers,
            config.threads,
            config.track,
            config.is_range_given,
        )

        for path in self.videos:
            check_video(path, metadata, config.is_range_given)
        self.reader = predictor.reader_for(self.samples, print_problem)
        # These errors mean that an image is damaged inside, that its size does not suit the model, or that the runtime
        # failed. An OSError, such as the journal's on a full disk, stops the job instead.
        skipped_errors = (RuntimeError, ValueError, MemoryError)
        self.image_detector = ImageDetector(
            predictor, self.reader, config.workers, config.scheduler, self.outputs.render, skipped_errors
        )

    def run(self) -> DetectReport:
        """Checks the output folder, and then runs the images and the videos."""
        if self.config.resume and self.journal.resume():
            self._keep_earlier_results()
        names = [*self.journal.file_names, *self._summary_files()]
        for key, files in self._files_by_input():
            if self._finished_entry(key, files) is None:
                names += files
        for stem in self.addresses.values():
            names += self.video_detector.file_names_of(stem)
        self.folder.check(names)
        for name in self.dataset_writers:
            self.folder.check_dataset(name)
        if "labels" in self.outputs.writers:
            self._check_for_true_labels()

        for writer in self.dataset_writers.values():
            for loss in writer.describe_losses(self.predictor.outputs, self.predictor.metadata):
                warnings.warn(loss, stacklevel=2)
        if self.videos or self.addresses:
            self._warn_of_flags_for_images()
        self._run_images()
        for path, key in self.videos.items():
            self._run_video(path, key)
        for address, stem in self.addresses.items():
            self._run_address(address, stem)
        self.report.skipped = len(self.reader.failed)
        if not self.report.images and not self.report.frames:
            raise ValueError("no image could be run, so there are no results")
        self.folder.clear_earlier()
        if not self.report.skipped and not self.report.unwritten:
            self.journal.finish()
        return self.report

    def _warn_of_flags_for_images(self) -> None:
        if self._saved_forms:
            warnings.warn("--save is for images. A video's detections are in its JSON lines", stacklevel=2)
        if self.config.workers or self.config.scheduler:
            warnings.warn("workers are for images. Videos run in this process, one after another", stacklevel=2)

    def _check_for_true_labels(self) -> None:
        """Raises if predicted label images would lie among the user's own, where nothing tells the two apart."""
        for path in (self.folder.path / "labels").rglob("[!.]*"):
            name = path.relative_to(self.folder.path).as_posix()
            if path.suffix.lower() in IMAGE_SUFFIXES and not self.folder.wrote(name):
                raise FileExistsError(
                    f"predictions would be mixed with your label images, such as {path}. Give another folder with -o"
                )

    def _files_by_input(self) -> Iterator[tuple[Key, list[str]]]:
        for key in self.images.values():
            yield key, list(self._image_files(key).values())
        for key in self.videos.values():
            yield key, self.video_detector.file_names(key)

    def _image_files(self, key: Key) -> dict[str, str]:
        """Returns the file that each image writer makes for an image."""
        return {name: f"{name}/{key.stem}{writer.suffix}" for name, writer in self.outputs.writers.items()}

    def _summary_files(self) -> list[str]:
        return [name for writer in self.summary_writers for name in writer.file_names()] if self.images else []

    def _keep_earlier_results(self) -> None:
        """Goes on with the files of the inputs that this job shares with the earlier one. The rest are moved aside.

        An image that has changed since counts as shared, and its results are brought up to date.
        """
        outdated = set(self.journal.inputs()) - {*self.images.values(), *self.videos.values()}
        self.journal.forget(outdated)
        image_names = {(key.stem, key.path) for key in self.images.values()}
        other_stems = {key.stem for key in outdated if (key.stem, key.path) not in image_names}
        for key, files in self._files_by_input():
            if key.stem not in other_stems:
                self.folder.keep(files)
        if not other_stems:
            self.folder.keep(self._summary_files())
            self.folder.keep(self.dataset_writers if self.images else ())

    def _finished_entry(self, key: Key, files: Iterable[str]) -> Entry | None:
        """Returns an input's entry if an earlier run recorded it, and all of its output files are still there."""
        entry = self.journal.get(key)
        if entry and all(name in entry.written and self.folder.is_kept(name) for name in files):
            return entry
        return None

    def _run_images(self) -> None:
        """Runs the images that the journal lacks, and then writes the summaries of all images from the journal."""
        remaining = []
        for sample in self.samples:
            key = self.images[sample.path]
            entry = self._finished_entry(key, self._image_files(key).values())
            if entry is None:
                remaining.append(sample)
            else:
                self._count(sample, self.outputs.to_detections(entry))
        self.report.resumed = len(self.samples) - len(remaining)
        if self.settings.is_tiled and "geojson" in self.outputs.writers:
            remaining = [sample for sample in remaining if self._check_place(sample)]
        with self.image_detector as detector:
            for result in detector.run(remaining, self._tile_log):
                key = self.images[result.sample.path]
                self.journal.begin_writing()
                written = self._write_image_files(key, result)
                entry = Entry(result.detections, result.detections.cut_score, tuple(written))
                self.journal.add(key, entry)
                self._count(result.sample, self.outputs.to_detections(entry))

        finished = [sample for sample in self.samples if sample.path not in self.reader.failed]
        if finished:
            stems = short_stems([self.images[sample.path].stem for sample in finished])
            with self.folder.write_several() as drafts:
                for writer in self.summary_writers:
                    writer.write(drafts, self._results(finished, stems))
            if self.dataset_writers:
                self._write_datasets(finished)
            self.report.images = len(finished)

    def _write_datasets(self, samples: list[Sample]) -> None:
        stems = flat_stems([self.images[sample.path].stem for sample in samples])
        paths = [Path(sample.path) for sample in samples]
        for name, writer in self.dataset_writers.items():
            links = {writer.image_file(path, stem): path for path, stem in zip(paths, stems, strict=True)}
            with self.folder.write_dataset(name, links) as drafts:
                writer.write(drafts, self._results(samples, stems))

    def _count(self, sample: Sample, detections: Detections) -> None:
        self.report.detections += len(detections)
        if LIMIT_COLUMN in detections:
            self.report.full += 1
            print_problem(describe_full(sample.path, self.predictor.metadata))

    def _check_place(self, sample: Sample) -> bool:
        """Skips a scene whose place GeoJSON cannot use, before its tiles take hours. Tells whether it stays."""
        try:
            read_geo_transform(sample.path)
        except PlaceError as error:
            self.reader.skip(sample.path, error)
            return False
        except Exception:  # a damaged file is reported when its turn comes
            return True
        return True

    def _tile_log(self, sample: Sample) -> JournalTileLog:
        return JournalTileLog(self.journal, self.images[sample.path], self.predictor.metadata)

    def _write_image_files(self, key: Key, result: DetectedImage) -> list[str]:
        """Writes one image's output files, reports any that fail, and returns the names of the others."""
        written = []
        for writer_name, name in self._image_files(key).items():
            try:
                with self.folder.write(name) as draft:
                    self._write_image_file(writer_name, draft, result)
            except WRITER_ERRORS as error:
                if isinstance(error, OSError) and error.errno in DISK_FULL:  # every later file would fail too
                    raise
                print_problem(f"cannot write {self.folder.path / name}: {cause_of(error)}")
                self.report.unwritten += 1
            else:
                written.append(name)
        return written

    def _write_image_file(self, writer_name: str, path: Path, result: DetectedImage) -> None:
        if result.image is not None:
            self.outputs.write(writer_name, path, result.image, result.detections)
            return
        assert result.files is not None
        contents = result.files[writer_name]
        if isinstance(contents, Exception):
            raise contents
        path.write_bytes(contents)

    def _results(self, samples: list[Sample], stems: list[str]) -> Iterator[ImageResult]:
        """Reads the results back from the journal, so that they are never all in memory."""
        for sample, stem in zip(samples, stems, strict=True):
            entry = self.journal.get(self.images[sample.path])
            assert entry is not None
            yield ImageResult(Path(sample.path), sample.id, stem, self.outputs.to_detections(entry))

    def _run_video(self, path: str, key: Key) -> None:
        entry = self._finished_entry(key, self.video_detector.file_names(key))
        totals = VideoTotals(**entry.columns) if entry else VideoTotals()
        if entry is None:
            try:
                video = Video(Path(path), self.predictor.metadata.pixel_format)
                self.video_detector.run(video, key, totals)
            except (RuntimeError, OSError, ValueError, MemoryError, ModuleNotFoundError) as error:
                if isinstance(error, OSError) and error.filename != path:  # writing has failed, and not the video
                    raise
                self.reader.skip(path, error)
            else:
                if video.damage:
                    print_problem(f"kept the frames of {path} before its damage: {video.damage}")
                    self.reader.failed.add(path)
        self._count_video(path, totals)

    def _run_address(self, address: Address, stem: str) -> None:
        totals = VideoTotals()
        problem = self.video_detector.run_address(address, stem, totals)  # a live one returns normally at Ctrl-C
        if problem:
            print_problem(problem)
            self.reader.failed.add(f"{address} as {stem}")
        self._count_video(str(address), totals)

    def _count_video(self, name: str, totals: VideoTotals) -> None:
        self.report.frames += totals.frames
        self.report.detections += totals.detections
        self.report.full += totals.full_frames
        if totals.full_frames:
            frames = "1 frame" if totals.full_frames == 1 else f"each of {totals.full_frames:,} frames"
            print_problem(describe_full(f"{frames} of {name}", self.predictor.metadata))


def _categories(metadata: Metadata, dataset: Dataset | None, class_map: ClassMap | None) -> dict[int, Category]:
    """Returns the category to write for each of the model's labels.

    The categories are the data set's. Without a data set, a category's id is the label, and its name is the model's.
    """
    if dataset is not None:
        return match_categories(
            dataset.declared_categories(),
            dataset.source,
            metadata.num_classes,
            metadata.background,
            metadata.class_names,
            class_map,
        )
    if class_map:
        raise ValueError("--class-map pairs the model's classes with those of a COCO file. Give that with --coco")
    num_classes = metadata.num_classes or len(metadata.class_names or ())
    if not num_classes:
        raise ValueError("the model's metadata has no num_classes. Export it again")
    labels = [label for label in range(num_classes) if label != metadata.background]
    return {label: Category(label, metadata.name_of(label)) for label in labels}
