"""Detects in overlapping tiles of a large image, and reports each object once and whole."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import rotated
from .._table import group_tiles
from ..structures.mask_forms import finish_masks

Found = dict[str, Any]
# From tiles [side, side, C] to their detections, with any masks unpasted.
DetectTiles = Callable[[list[NDArray[Any]]], list[Found]]


class Grid:
    """Square tiles, spread evenly. Their cores, which reach to the middle of each overlap, share the image out.

    Args:
        overlap: the least, in pixels or, below 1, as a share of `side`.
    """

    def __init__(self, size: Sequence[int], side: int, overlap: float) -> None:
        shared = round(overlap * side if overlap < 1 else overlap)
        if not 0 <= shared <= 0.75 * side:
            raise ValueError(f"the overlap must be from 0 to three quarters of a tile, but is {overlap} for {side}")
        self.size, self.side = (size[0], size[1]), side
        counts = (max(-(-(length - shared) // (side - shared)), 1) for length in self.size)
        self.tops, self.lefts = (
            np.linspace(0, max(length - side, 0), count).round().astype(np.int64)
            for length, count in zip(self.size, counts, strict=True)
        )
        # Each is [tiles, 4], and is infinite on the sides where the image ends.
        self.inner_edges = self._rectangles(lambda starts: (starts[1:], starts[:-1] + side))
        self.cores = self._rectangles(lambda starts: ((starts[1:] + starts[:-1] + side) / 2,) * 2)

    def __len__(self) -> int:
        return len(self.tops) * len(self.lefts)

    def corner(self, tile: int) -> tuple[int, int]:
        return int(self.tops[tile // len(self.lefts)]), int(self.lefts[tile % len(self.lefts)])

    def room(self, boxes: NDArray[Any], tiles: NDArray[Any]) -> NDArray[Any]:
        """From each box to the nearest edge at which its tile cuts the image."""
        return np.asarray(((boxes - self.inner_edges[tiles]) * [1, 1, -1, -1]).min(1))

    def _rectangles(self, between: Callable[[NDArray[Any]], Sequence[NDArray[Any]]]) -> NDArray[Any]:
        (top, bottom), (left, right) = between(self.tops), between(self.lefts)
        lows, highs = (
            np.meshgrid(np.r_[-np.inf, left], np.r_[-np.inf, top]),
            np.meshgrid(np.r_[right, np.inf], np.r_[bottom, np.inf]),
        )
        return np.stack([*lows, *highs], 2).reshape(-1, 4)


def detect_in_tiles(
    image: Any,
    grid: Grid,
    detect: DetectTiles,
    kinds: Mapping[str, str],
    batch_size: int,
    done: MutableMapping[int, Found] | None = None,
    progress: Callable[[range], Iterable[int]] = iter,
) -> Found:
    """One image's detections, with any masks unpasted and as bytes.

    Args:
        image: [H, W, C], or whatever gives such windows when it is sliced.
        kinds: of the outputs that hold coordinates or masks.
        done: each finished tile's detections, which this adds to.
    """
    done = {} if done is None else done
    tiles = _tiles_with_data(image, grid, (tile for tile in progress(range(len(grid))) if tile not in done))
    while batch := dict(itertools.islice(tiles, batch_size)):
        for tile, found in zip(batch, detect(list(batch.values())), strict=True):
            done[tile] = _placed(found, grid, tile, kinds)
    if not done:  # only the model knows its outputs' shapes
        [found] = detect([_window(image, grid, 0)])
        return _placed({name: value[:0] for name, value in found.items()}, grid, 0, kinds)
    counts = [len(done[tile]["boxes"]) if tile in done else 0 for tile in range(len(grid))]
    every = {name: np.concatenate([done[tile][name] for tile in sorted(done)]) for name in next(iter(done.values()))}
    done.clear()
    return _merged(every, np.array(counts), grid, kinds)


def _window(image: Any, grid: Grid, tile: int) -> NDArray[Any]:
    """A smaller image is padded, so that its objects keep their scale."""
    top, left = grid.corner(tile)
    pixels: NDArray[Any] = image[top : top + grid.side, left : left + grid.side]
    missing = [(0, grid.side - side) for side in pixels.shape[:2]]
    return np.pad(pixels, [*missing, (0, 0)]) if np.any(missing) else pixels


def _tiles_with_data(image: Any, grid: Grid, tiles: Iterable[int]) -> Iterator[tuple[int, NDArray[Any]]]:
    for tile in tiles:
        pixels = _window(image, grid, tile)
        own = pixels[: grid.size[0], : grid.size[1]]
        if (own[::16, ::16] != own[0, 0]).any() or (own != own[0, 0]).any():
            yield tile, pixels


def _upright(boxes: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(rotated.enclosing_boxes(boxes) if boxes.shape[1] == 5 else boxes, np.float32)


def _placed(found: Found, grid: Grid, tile: int, kinds: Mapping[str, str]) -> Found:
    """In the image's pixels. A detection that does not reach its tile's core is left to a neighbour."""
    (top, left), core, result = grid.corner(tile), grid.cores[tile], dict(found)
    for name in kinds.keys() & found.keys():
        if kinds[name] == "masks":
            result[name] = np.rint(found[name][:, 0].clip(0, 1) * 255).astype(np.uint8)
        else:
            shift = [left, top] * 2 if kinds[name] == "boxes" else [left, top] + [0] * (found[name].shape[-1] - 2)
            result[name] = found[name] + np.array(shift, np.float32)
    boxes = _upright(result["boxes"])
    kept = ((boxes[:, 2:] > core[:2]) & (boxes[:, :2] < np.minimum(core[2:], grid.size[::-1]))).all(1)
    return {name: value[kept] for name, value in result.items()}


def _merged(every: Found, counts: NDArray[Any], grid: Grid, kinds: Mapping[str, str]) -> Found:
    boxes, scores = _upright(every["boxes"]), np.ascontiguousarray(every["scores"], np.float32)
    arrays = boxes, scores, every["labels"].astype(np.int64), np.r_[0, counts.cumsum()], grid.tops, grid.lefts
    groups, tiles = np.empty(len(boxes), np.int64), np.repeat(np.arange(len(grid)), counts)
    corners = None
    if kinds["boxes"] == "oriented":  # a pixel larger all round, as the upright ones are compared
        corners = np.ascontiguousarray(rotated.to_corners(every["boxes"] + [0, 0, 2, 2, 0]), np.float32)
    addresses = [0 if x is None else x.ctypes.data for x in (*arrays, corners)]
    group_tiles(addresses, len(grid.tops), len(grid.lefts), grid.side, groups.ctypes.data)

    # A part near its tile's edge is left out if another tile is surer, and sees clearly where the object ends.
    is_clear = grid.room(boxes, tiles) > np.maximum((boxes[:, 2:] - boxes[:, :2]).max(1) / 10, 2)
    surest_clear = np.full_like(scores, -np.inf)
    np.maximum.at(surest_clear, groups[is_clear], scores[is_clear])
    used = np.flatnonzero(is_clear | ~(scores < surest_clear[groups]))
    unions = np.full_like(boxes, [np.inf, np.inf, -np.inf, -np.inf])
    np.minimum.at(unions[:, :2], groups[used], boxes[used, :2])
    np.maximum.at(unions[:, 2:], groups[used], boxes[used, 2:])
    # A group speaks through the tile that has most room around it. If none has any, its parts are joined.
    room = grid.room(unions[groups], tiles)
    order = used[np.lexsort((-scores[used], -room[used], groups[used]))]
    _, firsts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    best = order[firsts]
    for first, size in zip(*(x[(sizes > 1) & (room[best] < 1)] for x in (firsts, sizes)), strict=True):
        _join(every, order[first : first + size], unions[groups[order[first]]], kinds)
    # What only one tile found counts if its centre lies in that tile's core.
    centres, cores = (boxes[best, :2] + boxes[best, 2:]) / 2, grid.cores[tiles[best]]
    best = best[(np.bincount(groups)[groups[best]] > 1) | ((centres >= cores[:, :2]) & (centres < cores[:, 2:])).all(1)]
    best = best[np.argsort(-every["scores"][best], kind="stable")]
    return {name: every.pop(name)[best] for name in list(every)}


def _join(every: Found, parts: NDArray[Any], union: NDArray[Any], kinds: Mapping[str, str]) -> None:
    """Writes the whole object into the row of its first part."""
    for name in (name for name in every if kinds.get(name) == "masks"):
        side = every[name].shape[1:]
        within = (every["boxes"][parts] - np.tile(union[:2], 2)) * np.tile(side[::-1] / (union[2:] - union[:2]), 2)
        pasted = finish_masks(every[name][parts].astype(np.float32), within.astype(np.float32), side, True, "float")
        every[name][parts[0]] = np.rint(pasted.max(0)[0])
    if "keypoints" in every:
        surest = parts[every["keypoints_scores"][parts].argmax(0)]
        for name in ("keypoints", "keypoints_scores"):
            every[name][parts[0]] = every[name][surest, np.arange(len(surest))]
    if kinds["boxes"] == "oriented":
        union = rotated.from_corners(rotated.to_corners(every["boxes"][parts]).reshape(-1, 2))
    every["boxes"][parts[0]], every["scores"][parts[0]] = union, every["scores"][parts].max()


def finished(
    found: Found, size: Sequence[int], kinds: Mapping[str, str], aligned: bool, form: str, threshold: float = 0.5
) -> Found:
    """With the masks in one of Predictor's forms."""
    result = dict(found)
    if kinds["boxes"] != "oriented":
        result |= {"boxes": np.minimum(found["boxes"], np.array([size[1], size[0]] * 2, np.float32))}
    for name in (name for name in found if kinds.get(name) == "masks"):
        masks, boxes = found[name], found["boxes"]
        if form in ("rle", "polygons"):  # a few at a time, since floats take four times the memory
            parts = ((masks[i : i + 1024] / np.float32(255), boxes[i : i + 1024]) for i in range(0, len(masks), 1024))
            result[name] = [mask for part in parts for mask in finish_masks(*part, size, aligned, form, threshold)]
        else:
            result[name] = finish_masks(masks / np.float32(255), boxes, size, aligned, form, threshold)
    return result
