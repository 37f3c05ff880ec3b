"""The part of `roihead detect` that runs videos."""

import collections
import contextlib
import json
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .._files import atomic_write, name_in_errors
from ..data.drawing import draw
from ..data.images import ImageSource
from ..data.video import Frame, Video, write_video
from ..data.writers import WriterSettings
from ..data.writers.coco import coco_results
from ..structures.detections import Detections
from .journal import Journal
from .predictor import Predictor


class VideoDetector:
    """Runs a predictor on each frame of videos, and records the results in the journal.

    Args:
        predictor: gives masks in the form "rle".
        journal: holds the frames that an earlier run finished, and receives the others.
        settings: the categories to write, and how to draw.
        with_categories: turns a frame's columns into the detections to write.

    Attributes:
        frame_count, detection_count: the totals written so far, including those of a video that then failed.
    """

    def __init__(
        self,
        predictor: Predictor,
        journal: Journal,
        settings: WriterSettings,
        with_categories: Callable[[dict[str, Any]], Detections],
    ) -> None:
        self._predictor = predictor
        self._journal = journal
        self._settings = settings
        self._with_categories = with_categories
        self.frame_count = 0
        self.detection_count = 0

    def run(self, video: Video, lines_path: Path, annotate: bool) -> None:
        """Writes a JSON line for each frame and, if `annotate` is set, an annotated video beside the lines."""
        settings = self._settings
        lines_path.parent.mkdir(exist_ok=True)
        with contextlib.ExitStack() as stack:
            annotated = None
            if annotate:
                draft = stack.enter_context(atomic_write(lines_path.with_suffix(".mp4")))
                annotated = stack.enter_context(write_video(draft, video.rate))
            stack.enter_context(name_in_errors(lines_path))
            lines = stack.enter_context(lines_path.open("w", encoding="utf-8", buffering=1))
            frames = stack.enter_context(contextlib.closing(self._detect_in_frames(video)))
            progress = tqdm(frames, total=video.frame_count, unit="frame", disable=None, leave=False)
            for index, (frame, detections) in enumerate(progress):
                results = coco_results(detections, index, settings.categories, settings.is_detectron2)
                print(json.dumps({"frame": index, "time": round(frame.time, 6), "detections": results}), file=lines)
                if annotated:
                    annotated.add(frame.time, draw(frame.image, settings.confident(detections), settings.font))
                self.frame_count += 1
                self.detection_count += len(detections)

    def _detect_in_frames(self, video: Video) -> Generator[tuple[Frame, Detections], None, None]:
        """Takes the first frames' detections from the journal, as far as it has them, and runs the rest."""
        frames = iter(video)
        resumed_count = 0
        # The journal must come first in the zip. When it runs out, no frame has then been taken and lost.
        for (_, columns), frame in zip(self._journal.parts(video.path), frames, strict=False):
            resumed_count += 1
            yield frame, self._with_categories(columns)

        waiting: collections.deque[Frame] = collections.deque()  # the predictor reads ahead of its results

        def images() -> Iterator[ImageSource]:
            for frame in frames:
                waiting.append(frame)
                yield frame.image

        for index, detections in enumerate(self._predictor.stream(images()), start=resumed_count):
            self._journal.add_part(video.path, index, detections)
            yield waiting.popleft(), self._with_categories(detections)
