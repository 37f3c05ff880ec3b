"""The part of `roihead detect` that runs videos, cameras and addresses."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from tqdm import tqdm

from .._addresses import Address
from .._files import name_in_errors
from .._output_folder import OutputFolder
from ..data.drawing import draw
from ..data.sample_reader import print_problem
from ..data.video import Frame, Video, VideoSource, VideoWriter, write_video
from ..data.video_streams import LiveVideo, open_address
from ..data.writers import LIMIT_COLUMN, WriterSettings
from ..data.writers.coco import coco_results
from ..structures.detections import Detections
from .journal import Entry, Journal, Key
from .predictor import Predictor
from .tracking import Tracker
from .video_inputs import check_stream
from .video_stream import detect_in_frames

FrameResults = Generator[tuple[Frame, Detections], None, None]

MIN_FREE_BYTES = 100 * 2**20  # a live source stops here, while its files can still be finished


@dataclass
class VideoTotals:
    """Counts what has been written of one video."""

    frames: int = 0
    detections: int = 0
    full_frames: int = 0  # whose confident detections fill the model's limit


@dataclass(frozen=True)
class VideoDetector:
    """Runs a predictor on the frames of videos, and records the results of files in the journal.

    Attributes:
        predictor: gives masks in the form "rle".
        folder: the output folder.
        journal: holds the frames that an earlier run finished, and receives the others.
        settings: the categories to write, and how to draw.
        to_detections: turns a frame's entry into the detections to write.
        annotates: whether to write an annotated video beside the JSON lines.
        threads: how many the encoder may use, or None to let it choose.
        tracks: whether each object gets an id.
        is_range_given: whether the user has stated black and white.
    """

    predictor: Predictor
    folder: OutputFolder
    journal: Journal
    settings: WriterSettings
    to_detections: Callable[[Entry], Detections]
    annotates: bool
    threads: int | None
    tracks: bool = False
    is_range_given: bool = False

    def file_names(self, key: Key) -> list[str]:
        return self.file_names_of(key.stem)

    def file_names_of(self, stem: str) -> list[str]:
        """Returns the name of a video's JSON lines, and then that of any annotated video."""
        suffixes = [".jsonl", ".mp4"] if self.annotates else [".jsonl"]
        return [f"videos/{stem}{suffix}" for suffix in suffixes]

    def run(self, video: Video, key: Key, totals: VideoTotals) -> None:
        """Writes a video's files, and counts in `totals` as it goes, so that they also hold after a failure."""
        if any(self.journal.parts(key)):
            self.journal.begin_writing()  # which opens the database anew, so it cannot wait until frames are being read
        self._write(video, self._detect_with_journal(video, key), key.stem, totals)
        if not video.damage:
            self.journal.add(key, Entry(asdict(totals), written=tuple(self.file_names(key))))

    def run_address(self, address: Address, stem: str, totals: VideoTotals) -> str | None:
        """Writes the files of a camera or a URL, and returns what went wrong with it, if anything.

        A live source runs until Ctrl-C. There is no journal, since an address may give other frames the next time.
        """
        metadata = self.predictor.metadata
        try:
            video = open_address(address, metadata.pixel_format, print_problem)
        except ConnectionError as error:
            return str(error)
        with contextlib.closing(video), contextlib.ExitStack() as stack:
            try:
                check_stream(video, address, metadata, self.is_range_given)
                if isinstance(video, LiveVideo):
                    stack.enter_context(_on_interrupt(video.stop))
                    print_problem(f"{address} is live. Press Ctrl-C to end")
                self._write(video, self._detect(video), stem, totals)
            except (RuntimeError, ValueError, MemoryError) as error:
                return f"cannot run {address}: {error}"
        return f"kept the frames of {address} before its damage: {video.damage}" if video.damage else None

    def _write(self, video: VideoSource, results: FrameResults, stem: str, totals: VideoTotals) -> None:
        settings = self.settings
        lines_name, *annotated_names = self.file_names_of(stem)
        tracker = Tracker(settings.confident) if self.tracks else None
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.closing(results))
            first = list(itertools.islice(results, 1))  # a video that cannot be run leaves the folder as it is
            if not first:
                raise ValueError(video.damage or "it has no frames")
            lines_path = self.folder.write_in_place(lines_name)
            annotated = None
            for name in annotated_names:
                annotated = stack.enter_context(self._write_annotated(video, name))
            stack.enter_context(name_in_errors(lines_path))
            lines = stack.enter_context(lines_path.open("w", encoding="utf-8", buffering=1))
            frames = itertools.chain(first, results)
            for frame, detections in tqdm(frames, total=video.frame_count, unit="frame", disable=None, leave=False):
                if tracker:
                    detections = tracker.update(detections, frame.time)
                rows = coco_results(detections, frame.number, settings.categories, settings.is_detectron2)
                line = {"frame": frame.number, "time": round(frame.time, 6), "detections": rows}
                if LIMIT_COLUMN in detections:
                    line[LIMIT_COLUMN] = True
                    totals.full_frames += 1
                lines.write(json.dumps(line) + "\n")
                if annotated:
                    with name_in_errors(self.folder.path / annotated_names[0]):
                        picture = draw(frame.image, settings.confident(detections), settings.font, by_class=True)
                        annotated.add(frame.time, picture)
                totals.frames += 1
                totals.detections += len(detections)
                if isinstance(video, LiveVideo):
                    _check_free_space(lines_path)
        self.folder.adopt([lines_name])

    @contextlib.contextmanager
    def _write_annotated(self, video: VideoSource, name: str) -> Iterator[VideoWriter]:
        """A live source's frames never come again, so its video is not a draft that a failure would remove."""
        if isinstance(video, LiveVideo):
            path = self.folder.write_in_place(name)
            with name_in_errors(path), write_video(path, video.rate, self.threads, video.pixel_aspect, True) as writer:
                yield writer
            self.folder.adopt([name])
        else:
            with (
                self.folder.write(name) as draft,
                write_video(draft, video.rate, self.threads, video.pixel_aspect) as writer,
            ):
                yield writer

    def _detect(self, video: VideoSource) -> FrameResults:
        for frame, detections in detect_in_frames(video, self.predictor.stream):
            yield frame, self.to_detections(Entry(detections, detections.cut_score))

    def _detect_with_journal(self, video: Video, key: Key) -> FrameResults:
        """Takes the first frames' detections from the journal, as far as it has them, and runs the rest."""
        frames = iter(video)
        # The journal must come first in the zip. When it runs out, no frame has then been taken and lost.
        for (_, entry), frame in zip(self.journal.parts(key), frames, strict=False):
            yield frame, self.to_detections(entry)
        for frame, detections in detect_in_frames(frames, self.predictor.stream):
            entry = Entry(detections, detections.cut_score)
            self.journal.add_part(key, frame.number, entry)
            yield frame, self.to_detections(entry)


def _check_free_space(path: Path) -> None:
    if shutil.disk_usage(path).free < MIN_FREE_BYTES:
        cause = f"{os.strerror(errno.ENOSPC)}: stopped with less than {MIN_FREE_BYTES // 2**20} MiB free"
        raise OSError(errno.ENOSPC, cause, str(path))


@contextlib.contextmanager
def _on_interrupt(stop: Callable[[], None]) -> Iterator[None]:
    """Makes the first Ctrl-C or SIGTERM call `stop`, so that no write is cut short. A second one interrupts."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread gets signals
        yield
        return
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def handle(*details: object) -> None:
        stop()
        restore()

    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()
