"""The part of `roihead detect` that runs videos."""

import collections
import contextlib
import itertools
import json
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, dataclass

from tqdm import tqdm

from .._files import name_in_errors
from .._output_folder import OutputFolder
from ..data.drawing import draw
from ..data.images import ImageSource
from ..data.video import Frame, Video, write_video
from ..data.writers import LIMIT_COLUMN, WriterSettings
from ..data.writers.coco import coco_results
from ..structures.detections import Detections
from .journal import Entry, Journal, Key
from .predictor import Predictor


@dataclass
class VideoTotals:
    """Counts what has been written of one video."""

    frames: int = 0
    detections: int = 0
    full_frames: int = 0  # whose confident detections fill the model's limit


@dataclass(frozen=True)
class VideoDetector:
    """Runs a predictor on each frame of videos, and records the results in the journal.

    Attributes:
        predictor: gives masks in the form "rle".
        folder: the output folder.
        journal: holds the frames that an earlier run finished, and receives the others.
        settings: the categories to write, and how to draw.
        to_detections: turns a frame's entry into the detections to write.
        annotates: whether to write an annotated video beside the JSON lines.
        threads: how many the encoder may use, or None to let it choose.
    """

    predictor: Predictor
    folder: OutputFolder
    journal: Journal
    settings: WriterSettings
    to_detections: Callable[[Entry], Detections]
    annotates: bool
    threads: int | None

    def file_names(self, key: Key) -> list[str]:
        """Returns the name of a video's JSON lines, and then that of any annotated video."""
        suffixes = [".jsonl", ".mp4"] if self.annotates else [".jsonl"]
        return [f"videos/{key.stem}{suffix}" for suffix in suffixes]

    def run(self, video: Video, key: Key, totals: VideoTotals) -> None:
        """Writes a video's files, and counts in `totals` as it goes, so that they also hold after a failure."""
        settings = self.settings
        lines_name, *annotated_names = self.file_names(key)
        if any(self.journal.parts(key)):
            self.journal.begin_writing()  # which opens the database anew, so it cannot wait until frames are being read
        with contextlib.ExitStack() as stack:
            results = stack.enter_context(contextlib.closing(self._detect_in_frames(video, key)))
            first = list(itertools.islice(results, 1))  # a video that cannot be run leaves the folder as it is
            if not first:
                raise ValueError(video.damage or "it has no frames")
            lines_path = self.folder.write_in_place(lines_name)
            annotated = None
            for name in annotated_names:
                draft = stack.enter_context(self.folder.write(name))
                annotated = stack.enter_context(write_video(draft, video.rate, self.threads, video.pixel_aspect))
            stack.enter_context(name_in_errors(lines_path))
            lines = stack.enter_context(lines_path.open("w", encoding="utf-8", buffering=1))
            frames = itertools.chain(first, results)
            progress = tqdm(frames, total=video.frame_count, unit="frame", disable=None, leave=False)
            for index, (frame, detections) in enumerate(progress):
                rows = coco_results(detections, index, settings.categories, settings.is_detectron2)
                line = {"frame": index, "time": round(frame.time, 6), "detections": rows}
                if LIMIT_COLUMN in detections:
                    line[LIMIT_COLUMN] = True
                    totals.full_frames += 1
                print(json.dumps(line), file=lines)
                if annotated:
                    with name_in_errors(self.folder.path / annotated_names[0]):
                        annotated.add(frame.time, draw(frame.image, settings.confident(detections), settings.font))
                totals.frames += 1
                totals.detections += len(detections)
        self.folder.adopt([lines_name])
        if not video.damage:
            self.journal.add(key, Entry(asdict(totals), written=tuple(self.file_names(key))))

    def _detect_in_frames(self, video: Video, key: Key) -> Generator[tuple[Frame, Detections], None, None]:
        """Takes the first frames' detections from the journal, as far as it has them, and runs the rest."""
        frames = iter(video)
        resumed_count = 0
        # The journal must come first in the zip. When it runs out, no frame has then been taken and lost.
        for (_, entry), frame in zip(self.journal.parts(key), frames, strict=False):
            resumed_count += 1
            yield frame, self.to_detections(entry)

        waiting: collections.deque[Frame] = collections.deque()  # the predictor reads ahead of its results

        def images() -> Iterator[ImageSource]:
            for frame in frames:
                waiting.append(frame)
                yield frame.image

        for index, detections in enumerate(self.predictor.stream(images()), start=resumed_count):
            entry = Entry(detections, detections.cut_score)
            self.journal.add_part(key, index, entry)
            yield waiting.popleft(), self.to_detections(entry)
