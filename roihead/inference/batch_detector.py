"""`roihead detect`: from image and video files to results and pictures."""

import collections
import contextlib
import hashlib
import itertools
import json
import os
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .._files import atomic_write, naming
from ..data import forms, video
from ..data.coco import CocoFile, Row, result_rows
from ..data.drawing import draw, load_font
from ..data.images import ImageSet, find_images
from ..data.pixels import as_image
from ..data.rasters import Raster
from .journal import FinishedTiles, Journal
from .predictor import Predictor

_LARGEST_JPEG = 65500, 65500
_LONGEST_STEM = 230  # bytes, which leaves room for a number and the suffix
_FILES = {"pictures": ".jpg", "geojson": ".geojson", "labels": ".tif"}  # each folder, and the suffix of its files
_FAILURES = RuntimeError, OSError, ValueError, MemoryError


@dataclass
class Outcome:
    images: int = 0
    frames: int = 0
    detections: int = 0
    resumed: int = 0  # images that an earlier run had finished
    skipped: int = 0
    lost_files: int = 0


@dataclass
class Job:
    """Each image's rows go to the journal first. That stays if anything failed, for another try at just that.

    Attributes:
        saves: what to write beside results.json, of "pictures", "geojson", "labels", "csv" and "dota".
        least_score: of the detections in those, except the last, which is for scoring.
    """

    predictor: Predictor
    folder: Path
    listed: CocoFile | None
    saves: Sequence[str]
    least_score: float
    font: Path | None
    journal: Journal
    outcome: Outcome = field(default_factory=Outcome)

    def run(self, given: Sequence[Path]) -> Outcome:
        metadata, own = self.predictor.metadata, [self.folder / name for name in ("pictures", "labels", "videos")]
        for folder in own:
            if any(path.resolve().is_relative_to(folder.resolve()) for path in given):
                raise ValueError(f"the {folder.name} would replace the images in {folder}. Give another folder with -o")
        videos = [path for path in dict.fromkeys(given) if path.suffix.lower() in video.SUFFIXES and not path.is_dir()]
        paths = find_images([path for path in given if path not in videos], exclude=own)
        self._images = ImageSet(paths, self.listed if paths else None, metadata.pixel_format, bool(metadata.tile))
        named = metadata.num_classes, metadata.background, metadata.class_names
        self._categories = self.listed.by_label(*named) if self.listed else {}
        self._labels = {category["id"]: label for label, category in self._categories.items()}
        load_font(self.font)
        self.folder.mkdir(parents=True, exist_ok=True)

        if videos and set(self.saves) - {"pictures"}:
            warnings.warn("--save is for images. A video's detections are in its JSON lines", stacklevel=2)
        if paths:
            self._run_images()
        for path, stem in _stems(videos).items():
            try:
                self._run_video(path, self.folder / "videos" / f"{stem}.jsonl")
            except (*_FAILURES, ModuleNotFoundError) as error:
                self._images.skip(path, error)
        self.outcome.skipped = len(self._images.failed)
        if not self.outcome.images and not self.outcome.frames:
            raise ValueError("no image could be run, so there are no results")
        if not (self.outcome.skipped or self.outcome.lost_files):
            self.journal.path.unlink()
        return self.outcome

    def _rows(self, found: dict[str, Any], image_id: Any) -> list[Row]:
        metadata = self.predictor.metadata
        for label in [] if self.listed else set(found["labels"].tolist()):
            self._categories[label], self._labels[label] = {"id": label, "name": metadata.name_of(label)}, label
        return result_rows(found, image_id, self._categories, metadata.is_detectron2)

    def _shown(self, rows: Iterable[Row]) -> list[Row]:
        return [row for row in rows if row["score"] >= self.least_score]

    def _run_images(self) -> None:
        images, stems = self._images, _stems(self._images.ids)
        done: dict[Path, list[Row]] = {}

        def files(path: Path) -> list[Path]:
            return [self.folder / name / f"{stems[path]}{_FILES[name]}" for name in self.saves if name in _FILES]

        for path in images.ids:
            entry = self.journal.get(path)
            if entry and entry.get("files") == [x.name for x in files(path)] and all(x.is_file() for x in files(path)):
                done[path] = entry["rows"]
        self.outcome.resumed = len(done)
        for path, image in images.read(path for path in images.ids if path not in done):
            tiles = self.journal.path.with_stem(
                f"unfinished-{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:12]}"
            )
            try:
                rows = done[path] = self._rows(self._detect(path, image, tiles), images.ids[path])
            except (RuntimeError, ValueError, MemoryError) as error:  # its size does not suit the model, or the runtime
                images.skip(path, error)
                continue
            saved = [file.name for file in files(path) if self._save(file, path, image, self._shown(rows))]
            self.journal.add(path, {"rows": rows, "files": saved})
            tiles.unlink(missing_ok=True)
        if done:
            self._write_results({path: done[path] for path in images.ids if path in done})

    def _detect(self, path: Path, image: Any, record: Path) -> dict[str, Any]:
        image = image if isinstance(image, Raster) else as_image(image)
        if not self.predictor.metadata.tile:
            return self.predictor([image])[0]
        try:
            done = FinishedTiles(Journal(record, self.journal.settings, self.journal.resume), path)
        except ValueError:  # left by a run with other flags
            done = FinishedTiles(Journal(record, self.journal.settings, False), path)
        return self.predictor._in_tiles(
            image, 0, done, lambda tiles: tqdm(tiles, unit="tile", disable=None, leave=False)
        )

    def _save(self, file: Path, path: Path, image: Any, rows: list[Row]) -> bool:
        try:
            file.parent.mkdir(exist_ok=True)
            with atomic_write(file) as draft:
                if file.parent.name == "pictures":
                    picture = draw(image, rows, self._labels, self.font, whole=not self.predictor.metadata.tile)
                    picture.thumbnail(_LARGEST_JPEG)
                    picture.save(draft, quality=90)
                elif file.parent.name == "geojson":
                    forms.write_geojson(draft, rows, forms.place_of(path))
                else:
                    forms.write_labels(draft, rows, image.shape, forms.place_of(path))
        except _FAILURES as error:
            self._images.report(f"cannot write {file}", error)
            self.outcome.lost_files += 1
            return False
        return True

    def _write_results(self, done: dict[Path, list[Row]]) -> None:
        ids = self._images.ids
        results = (row | {"image_id": ids[path], "file_name": str(path)} for path in done for row in done[path])
        with atomic_write(self.folder / "results.json") as draft, draft.open("w", encoding="utf-8") as file:
            file.write("[")
            file.writelines(", " * bool(index) + json.dumps(row) for index, row in enumerate(results))
            file.write("]")
        if "csv" in self.saves:
            tables = (forms.measure(path, self._shown(rows), forms.place_of(path)) for path, rows in done.items())
            with atomic_write(self.folder / "objects.csv") as draft:
                forms.write_table(draft, itertools.chain.from_iterable(tables))
        if "dota" in self.saves:
            metadata, stems = self.predictor.metadata, _stems(ids)
            names = [metadata.name_of(x) for x in range(metadata.num_classes or 0) if x != metadata.background]
            names = [category["name"] for category in self._categories.values()] if self.listed else names
            forms.write_dota(self.folder / "dota", {stems[path]: rows for path, rows in done.items()}, names)
        self.outcome.images, self.outcome.detections = len(done), sum(map(len, done.values()))

    def _run_video(self, path: Path, lines: Path) -> None:
        """The lines are their own record, so a resumed run only draws the finished frames again."""
        source, entry = video.Video(path, self.predictor.metadata.pixel_format), self.journal.get(path)
        lines.parent.mkdir(exist_ok=True)
        if not (entry and entry["lines"] == lines.name and lines.is_file()):
            lines.write_bytes(b"")
            self.journal.add(path, {"lines": lines.name})
        with contextlib.ExitStack() as stack:
            if draws := "pictures" in self.saves:
                add = stack.enter_context(
                    video.writing(stack.enter_context(atomic_write(lines.with_suffix(".mp4"))), source.rate)
                )
            frames = stack.enter_context(contextlib.closing(self._frames(source, lines)))
            for time, pixels, rows in tqdm(frames, total=source.count, unit="frame", disable=None, leave=False):
                self.outcome.frames += 1
                self.outcome.detections += len(rows)
                if draws:
                    colours = {row["category_id"]: row["category_id"] for row in rows} | self._labels
                    add(time, draw(pixels, self._shown(rows), colours, self.font))
        if source.damage:
            self._images.report(f"kept the frames of {path} before its damage", ValueError(source.damage))
            self._images.failed.add(path)

    def _frames(self, source: video.Video, lines: Path) -> Generator[tuple[float, Any, list[Row]], None, None]:
        frames, waiting = enumerate(source), collections.deque[tuple[int, tuple[float, Any]]]()

        def to_detect() -> Iterator[Any]:
            for frame in frames:
                waiting.append(frame)
                yield as_image(frame[1][1])

        with naming(lines), lines.open("r+b") as file:
            length = 0
            for line, (_, frame) in zip(itertools.takewhile(_is_whole, file), frames, strict=False):
                length += len(line)
                yield *frame, json.loads(line)["detections"]
            file.truncate(file.seek(length))
            for found in self.predictor.stream(to_detect()):
                index, (time, pixels) = waiting.popleft()
                rows = self._rows(found, index)
                file.write(f"{json.dumps({'frame': index, 'time': round(time, 6), 'detections': rows})}\n".encode())
                file.flush()
                yield time, pixels, rows


def _is_whole(line: bytes) -> bool:
    """A kill cuts a line short, and a power cut may leave zeros in one."""
    return line.endswith(b"}\n") and b"\0" not in line


def _stems(paths: Iterable[Path]) -> dict[Path, str]:
    """Images of one name, from different folders or in different formats, each get their own files."""
    names, taken, counts = {}, set[str](), collections.Counter[str]()
    for path in paths:
        stem = path.stem
        while len(bytes(Path(stem))) > _LONGEST_STEM:
            stem = stem[:-1]
        name = stem
        while name.casefold() in taken:
            counts[stem.casefold()] += 1
            name = f"{stem}-{counts[stem.casefold()] + 1}"
        taken.add(name.casefold())
        names[path] = name
    return names
