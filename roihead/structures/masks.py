"""A mask that is cropped to its object to save memory, and its conversions to and from run lengths and to polygons."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Rle = dict[str, Any]  # COCO's run-length encoding, with `size` and `counts`
Contours = list[list[NDArray[Any]]]  # see `find_contours`
MAX_RUN_LENGTH = 2**31 - 1  # pycocotools counts in 32 bits

# COCO packs a signed count into letters from "0" on. Each holds five bits of it, the lowest first.
_BITS_PER_LETTER = 5
_VALUE_BITS = 0b011111
_SIGN_BIT = 0b010000  # the last letter of a count holds the sign in this bit
_CONTINUATION_BIT = 0b100000
_MAX_LETTERS_PER_COUNT = 7  # enough for 32 bits and a sign


class CroppedMask(NamedTuple):
    """The part of an image's mask whose top left pixel is at `top`, `left`. The rest of the mask is empty."""

    pixels: NDArray[np.bool_]
    top: int
    left: int

    def overlapping_views(
        self, canvas: NDArray[Any], top: int = 0, left: int = 0
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Returns a view of `canvas` and a view of this mask, both cut to the pixels that the two share.

        The views have the same height and width, so `canvas_view[mask_view] = value` paints the mask onto the canvas.

        Args:
            canvas: [H, W, ...], the image or a part of the image.
            top, left: the position of the canvas's first pixel in the image.
        """
        y = self.top - top
        x = self.left - left
        canvas_height, canvas_width = canvas.shape[:2]
        mask = self.pixels[max(-y, 0) : max(canvas_height - y, 0), max(-x, 0) : max(canvas_width - x, 0)]
        height, width = mask.shape
        return canvas[max(y, 0) :, max(x, 0) :][:height, :width], mask


def encode_rle(mask: CroppedMask, size: Sequence[int]) -> Rle:
    """Returns COCO's run lengths in an image of this height and width, ready for JSON."""
    return encode_rles([mask], size)[0]


def encode_rles(masks: Sequence[CroppedMask], size: Sequence[int]) -> list[Rle]:
    """Does what `encode_rle` does for each mask. For small masks of about one height, it is several times as fast."""
    from pycocotools.mask import frPyObjects

    height, width = size
    area = height * width
    # COCO counts down the columns. Lay those of all masks end to end, with an empty pixel before and after each.
    first_columns = list(itertools.accumulate((mask.pixels.shape[1] for mask in masks), initial=0))
    stride = max(len(mask.pixels) for mask in masks) + 1
    pixels = np.zeros(first_columns[-1] * stride + 1, bool)
    columns = pixels[1:].reshape(-1, stride)
    for mask, (start, stop) in zip(masks, itertools.pairwise(first_columns), strict=True):
        columns[start:stop, : len(mask.pixels)] = mask.pixels.T
    # An edge is where a run starts or ends. These are numbered as if all columns were one image's, from its top.
    x, y = np.divmod((pixels[1:] != pixels[:-1]).nonzero()[0], stride)
    all_edges = x * height + y
    edge_ranges = itertools.pairwise(x.searchsorted(first_columns).tolist())

    uncompressed = []
    for mask, first_column, (start, stop) in zip(masks, first_columns, edge_ranges, strict=False):
        edges = np.empty(stop - start + 2, np.int64)
        edges[0] = 0
        edges[1:-1] = all_edges[start:stop] + ((mask.left - first_column) * height + mask.top)
        edges[-1] = area
        counts = (edges[1:] - edges[:-1]).tolist()
        if len(mask.pixels) >= height:
            counts = _join_across_columns(counts)
        if len(counts) > 1 and counts[-1] == 0:  # the mask has the image's last pixel
            counts.pop()
        if area > MAX_RUN_LENGTH:
            counts = _split_long_runs(counts)
        uncompressed.append({"size": [height, width], "counts": counts})
    encoded = frPyObjects(uncompressed, height, width)
    return [{"size": [height, width], "counts": rle["counts"].decode()} for rle in encoded]


def _join_across_columns(counts: list[int]) -> list[int]:
    """Joins each run that ends at the bottom of a column to one that starts at the top of the next."""
    joined = counts[:2]
    for gap, run in zip(counts[2::2], counts[3::2], strict=False):
        if gap == 0:
            joined[-1] += run
        else:
            joined += [gap, run]
    return joined + counts[-1:] if len(counts) > 1 else joined


def _split_long_runs(counts: list[int]) -> list[int]:
    """Breaks up the runs that pycocotools cannot count, with empty runs of the other value between the pieces."""
    pieces = []
    for count in counts:
        full_runs, rest = divmod(count, MAX_RUN_LENGTH)
        pieces += [MAX_RUN_LENGTH, 0] * full_runs
        pieces.append(rest)
    return pieces


def decode_rle(rle: Rle) -> CroppedMask:
    """Returns the smallest crop that holds COCO's run lengths. pycocotools would make the whole image."""
    height = rle["size"][0]
    counts = rle["counts"] if isinstance(rle["counts"], list) else _unpack_counts(rle["counts"])
    edges = np.cumsum(counts, dtype=np.int64)
    runs = edges[: len(edges) // 2 * 2].reshape(-1, 2)  # where each run of ones starts and ends
    starts, ends = runs[runs[:, 1] > runs[:, 0]].T
    if len(starts) == 0:
        return CroppedMask(np.zeros((0, 0), bool), 0, 0)
    first_x, first_y = np.divmod(starts, height)
    last_x, last_y = np.divmod(ends - 1, height)
    if (first_x == last_x).all():
        top = int(first_y.min())
        crop_height = int(last_y.max()) + 1 - top
    else:  # a run goes on from the bottom of one column to the top of the next
        top = 0
        crop_height = height
    left = int(first_x[0])
    crop_width = int(last_x[-1]) + 1 - left
    # Mark each run's start with 1 and its end with -1. The running sum is then the mask.
    steps = np.zeros(crop_width * crop_height + 1, np.int8)
    steps[(first_x - left) * crop_height + first_y - top] += 1
    steps[(last_x - left) * crop_height + last_y + 1 - top] -= 1
    columns = steps.cumsum(dtype=np.int8)[:-1].view(bool).reshape(crop_width, crop_height)
    return CroppedMask(columns.T, top, left)


def check_rle(rle: Rle) -> None:
    """Raises unless run lengths cover exactly their image. On any others, pycocotools may never return."""
    size = rle.get("size")
    if not isinstance(size, list) or len(size) != 2 or not all(_is_count(side) for side in size):
        raise ValueError("its mask has no `size` of a height and a width")
    counts = rle.get("counts")
    if isinstance(counts, str | bytes):
        counts = _unpack_counts(counts).tolist()
        are_counts = min(counts, default=0) >= 0
    else:
        are_counts = isinstance(counts, list) and all(_is_count(count) for count in counts)
    if counts is None or not are_counts:
        raise ValueError("the `counts` of its mask are not all whole numbers of 0 or more")
    height, width = size
    if sum(counts) != height * width:
        raise ValueError(f"the `counts` of its mask add up to {sum(counts):,}, and not to {height} x {width} pixels")


def _is_count(value: Any) -> bool:
    return isinstance(value, int | float) and value >= 0 and value % 1 == 0


def _unpack_counts(text: str | bytes) -> NDArray[np.int64]:
    """Decodes COCO's compressed string of run lengths."""
    letters = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8).astype(np.int64) - ord("0")
    if len(letters) == 0:
        return letters
    ends = np.flatnonzero((letters & _CONTINUATION_BIT) == 0) + 1
    lengths = np.diff(ends, prepend=0)
    has_only_digits = letters.min() >= 0 and letters.max() <= _CONTINUATION_BIT | _VALUE_BITS
    if not has_only_digits or letters[-1] & _CONTINUATION_BIT or lengths.max() > _MAX_LETTERS_PER_COUNT:
        raise ValueError("the `counts` of its mask are not COCO's compressed run lengths")
    starts = ends - lengths
    shifts = (np.arange(len(letters)) - np.repeat(starts, lengths)) * _BITS_PER_LETTER
    counts: NDArray[np.int64] = np.add.reduceat((letters & _VALUE_BITS) << shifts, starts)
    counts -= np.where(letters[ends - 1] & _SIGN_BIT, 1 << lengths * _BITS_PER_LETTER, 0)
    # From the fourth on, a count is stored as the difference from the last run of the same value.
    counts[1::2] = counts[1::2].cumsum()
    counts[2::2] = counts[2::2].cumsum()
    return counts


def find_contours(mask: CroppedMask) -> Contours:
    """Returns, for each connected part, its outline and then its holes.

    Each is [P, 2] points, x and y, halfway between the pixels inside and outside.
    """
    return _find_contours_of_all([mask])[0]


def to_polygons(mask: CroppedMask) -> list[list[float]]:
    """Returns the mask as COCO's polygons, which cannot have holes. So a slit joins each hole to its outline."""
    return all_to_polygons([mask])[0]


def all_to_polygons(masks: Sequence[CroppedMask]) -> list[list[list[float]]]:
    """Does what `to_polygons` does for each mask. For small masks of about one width, it is several times as fast."""
    return [[join_rings(rings).ravel().tolist() for rings in parts] for parts in _find_contours_of_all(masks)]


def _find_contours_of_all(masks: Sequence[CroppedMask]) -> list[Contours]:
    """Traces the masks in one picture, since a call of contourpy costs far more than a small mask's pixels do."""
    from contourpy import contour_generator

    contours: list[Contours] = [[] for _ in masks]
    picture, first_rows = _stack(masks)
    if not picture.any():
        return contours
    # The pixels are 0 or 1, so the filled region between the levels 0.5 and 2 is the masks.
    filled: Any = contour_generator(z=picture, fill_type="ChunkCombinedOffsetOffset").filled(0.5, 2)
    [points], [ring_starts], [part_starts] = filled
    points, ring_starts = _keep_corners(points, ring_starts.astype(np.intp))

    mask_of_point = np.searchsorted(first_rows, points[:, 1] + 0.5, "right") - 1
    # From a mask's place in the picture to its place in the image, where a pixel's centre is at 0.5.
    shifts = np.array([(mask.left - 1, mask.top - row) for mask, row in zip(masks, first_rows, strict=True)]) + 0.5
    points += shifts[mask_of_point]

    rings = [points[start:stop] for start, stop in itertools.pairwise(ring_starts.tolist())]
    mask_of_ring = mask_of_point[ring_starts[:-1]].tolist()
    for start, stop in itertools.pairwise(part_starts.tolist()):
        contours[mask_of_ring[start]].append(rings[start:stop])
    return contours


def _stack(masks: Sequence[CroppedMask]) -> tuple[NDArray[np.bool_], list[int]]:
    """Lays masks below each other, with an empty pixel around each. Returns the picture, and each mask's first row."""
    *first_rows, total_height = itertools.accumulate((len(mask.pixels) + 1 for mask in masks), initial=1)
    max_width = max((mask.pixels.shape[1] for mask in masks), default=0)
    picture = np.zeros((total_height, max_width + 2), bool)
    for mask, row in zip(masks, first_rows, strict=True):
        height, width = mask.pixels.shape
        picture[row : row + height, 1 : 1 + width] = mask.pixels
    return picture, first_rows


def _keep_corners(points: NDArray[Any], ring_starts: NDArray[np.intp]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Keeps the points where a ring turns: where the cross product of the two adjoining edges is not 0.

    Args:
        points: [P, 2], the rings end to end. Each repeats its first point at its end, and that repeat is dropped.
        ring_starts: the index of each ring's first point, and then P. The same is returned for the kept points.
    """
    firsts = ring_starts[:-1]
    repeats = ring_starts[1:] - 1
    edges = np.zeros((len(points) + 1, 2))
    edges[1:-1] = points[1:] - points[:-1]
    edges[firsts] = edges[repeats]  # a ring's last edge leads to its first point
    incoming = edges[:-1]
    outgoing = edges[1:]
    is_corner = incoming[:, 0] * outgoing[:, 1] != incoming[:, 1] * outgoing[:, 0]
    is_corner[repeats] = False
    corners = np.flatnonzero(is_corner)
    return points.take(corners, 0), np.searchsorted(corners, ring_starts)


def join_rings(rings: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Joins rings of [P, 2] points into one, by slits or bridges of no width. So the pixels inside stay the same."""
    joined, *others = rings
    for ring in others:
        x, y = ring[0]
        nearest = int((np.square(joined[:, 0] - x) + np.square(joined[:, 1] - y)).argmin())
        joined = np.concatenate([joined[: nearest + 1], ring, ring[:1], joined[nearest:]])
    return joined
