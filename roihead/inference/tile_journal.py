"""Keeps the finished tiles of a large image in a job's journal."""

from collections.abc import Iterable

from tqdm import tqdm

from ..structures.detections import Detections
from ..structures.metadata import Metadata
from .journal import Entry, Journal, Key
from .tiles import TileLog


class JournalTileLog(TileLog):
    """A tile log that starts from the tiles in the journal, records new tiles there, and shows a progress bar."""

    def __init__(self, journal: Journal, key: Key, metadata: Metadata) -> None:
        super().__init__()
        self._journal = journal
        self._key = key
        for tile, entry in journal.parts(key):
            self.finished[tile] = metadata.make_detections(dict(entry.columns), "unpasted")
            self.finished[tile].cut_score = entry.cut_score

    def add(self, tile: int, detections: Detections) -> None:
        super().add(tile, detections)
        self._journal.add_part(self._key, tile, Entry(detections, detections.cut_score))

    def remaining(self, count: int) -> Iterable[int]:
        return tqdm(super().remaining(count), unit="tile", disable=None, leave=False)
