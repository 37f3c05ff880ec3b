"""Merges the detections of overlapping tiles. A group is the detections that several tiles gave for one object."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import rotated
from ..._table import group_tiles
from ...structures.detections import Detections
from .grid import Grid

# A tile sees an object clearly if the margin from the box to the tile's cuts is larger than both of these.
_CLEAR_MARGIN_SHARE = 0.1  # a share of the box's longer side
_CLEAR_MARGIN_PIXELS = 2


def merge_tiles(candidates: Detections, counts: NDArray[Any], grid: Grid) -> Detections:
    """Returns one detection for each object, by falling score. It overwrites rows of `candidates`.

    Args:
        candidates: the detections of all tiles, in the image's pixels and in the order of the tiles.
        counts: the number of candidates from each tile.
        grid: the tiles.
    """
    boxes = np.array(candidates.box_kind.to_upright(candidates.boxes), np.float32, order="C")
    scores = np.array(candidates.scores, np.float32, order="C")
    tiles = np.repeat(np.arange(len(grid)), counts)
    groups = _group_by_object(candidates, boxes, scores, counts, grid)

    # A part is one detection of a group. A part near its tile's edge is dropped if another tile sees the object clearly
    # and with a higher score.
    longer_sides = (boxes[:, 2:] - boxes[:, :2]).max(1)
    is_clear = grid.margins(boxes, tiles) > np.maximum(_CLEAR_MARGIN_SHARE * longer_sides, _CLEAR_MARGIN_PIXELS)
    best_clear_scores = np.full_like(scores, -np.inf)
    np.maximum.at(best_clear_scores, groups[is_clear], scores[is_clear])
    is_dropped = ~is_clear & (scores < best_clear_scores[groups])
    parts = np.flatnonzero(~is_dropped)

    # A group's box encloses its remaining parts.
    group_boxes = np.full_like(boxes, [np.inf, np.inf, -np.inf, -np.inf])
    np.minimum.at(group_boxes[:, :2], groups[parts], boxes[parts, :2])
    np.maximum.at(group_boxes[:, 2:], groups[parts], boxes[parts, 2:])

    # The part whose tile has the widest margin around the group's box stands for the group.
    margins = grid.margins(group_boxes[groups], tiles)
    # This sorts by group, then by falling margin, then by falling score.
    parts = parts[np.lexsort((-scores[parts], -margins[parts], groups[parts]))]
    _, group_starts, part_counts = np.unique(groups[parts], return_index=True, return_counts=True)
    winners = parts[group_starts]

    # If even the winner's tile has less than a pixel of margin, no tile holds the whole object, so the parts are
    # joined.
    needs_joining = (part_counts > 1) & (margins[winners] < 1)
    for start, count in zip(group_starts[needs_joining], part_counts[needs_joining], strict=True):
        rows = parts[start : start + count]
        _join_parts(candidates, rows, boxes[rows], group_boxes[groups[rows[0]]])

    # An object that only one tile detected is kept only if its centre lies in that tile's core.
    centres = (boxes[winners, :2] + boxes[winners, 2:]) / 2
    cores = grid.cores[tiles[winners]]
    is_in_core = ((centres >= cores[:, :2]) & (centres < cores[:, 2:])).all(1)
    is_confirmed = np.bincount(groups)[groups[winners]] > 1
    winners = winners[is_confirmed | is_in_core]
    return candidates[winners[np.argsort(-candidates.scores[winners], kind="stable")]]


def _group_by_object(
    candidates: Detections, boxes: NDArray[Any], scores: NDArray[Any], counts: NDArray[Any], grid: Grid
) -> NDArray[np.int64]:
    """Returns the number of each candidate's group, from the C API."""
    labels = candidates.labels.astype(np.int64)
    tile_starts = np.concatenate([[0], counts.cumsum()])
    addresses = [array.ctypes.data for array in (boxes, scores, labels, tile_starts, grid.tops, grid.lefts)]
    # Oriented boxes are compared by their corners. They grow by a pixel on each side, as upright boxes do in the C
    # code.
    if candidates.is_oriented:
        corners = np.ascontiguousarray(rotated.to_corners(candidates.boxes + np.array([0, 0, 2, 2, 0])), np.float32)
        addresses.append(corners.ctypes.data)
    else:
        addresses.append(0)  # a null pointer, since there are no corners
    groups = np.empty(len(boxes), np.int64)
    group_tiles(addresses, len(grid.tops), len(grid.lefts), grid.side, groups.ctypes.data)
    return groups


def _join_parts(candidates: Detections, rows: NDArray[Any], boxes: NDArray[Any], union: NDArray[Any]) -> None:
    """Joins the parts of one object, and overwrites the first part in `candidates` with the result.

    Args:
        rows: the parts' indices in `candidates`.
        boxes: the parts' upright boxes.
        union: the box that encloses all of the parts.
    """
    parts = candidates[rows]
    whole = {name: candidates.kind_of(name).merge(column, boxes, union) for name, column in parts.items()}
    whole["scores"] = parts.scores.max()
    for name in candidates.mask_columns:
        whole[name] = np.rint(whole[name])  # the masks are stored as bytes
    if "keypoints" in parts:  # each keypoint comes from the part that gives it the highest score
        best_parts = parts.keypoints_scores.argmax(0)
        keypoints = np.arange(len(best_parts))
        for name in ("keypoints", "keypoints_scores", "keypoints_visible"):
            if name in parts:
                whole[name] = parts[name][best_parts, keypoints]
    for name, value in whole.items():
        candidates[name][rows[0]] = value
