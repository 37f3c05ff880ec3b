"""Makes a data set of the image files that a command is given, with their ids and annotations from a COCO file."""

import filecmp
import os
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..._files import PathLike
from ...structures.dataset import NO_SPLIT, UNKNOWN_SIZE, Dataset, Sample
from .angles import Angles
from .coco_file import CocoFile, CocoImage

_Endings = tuple[tuple[str, ...], tuple[str, ...]]  # the last parts of a path in any case, and the last parts exactly


class _Likeness(NamedTuple):
    """How many parts two paths share at their end. Case decides only between paths that are otherwise alike."""

    in_any_case: int
    exactly: int


def unlabelled_dataset(paths: Iterable[Path]) -> Dataset:
    """Returns a data set of these images, with ids from 1 and no annotations. No image is opened."""
    samples = [Sample(str(path), UNKNOWN_SIZE, [], id) for id, path in enumerate(paths, start=1)]
    return Dataset("the images", splits={NO_SPLIT: samples})


def listed_dataset(
    paths: Sequence[Path], coco_path: PathLike, with_annotations: bool, angles: str | None = None
) -> Dataset:
    """Returns a data set of the images in `paths` that a COCO file lists. No image is opened.

    The samples get the file's image ids, and the data set gets the file's categories. The annotations are included only
    if `with_annotations` is set, and `angles` is as in `LabelOptions`.
    """
    coco = CocoFile(coco_path, Angles(angles))
    images = _identify(paths, coco)
    if paths and not images:
        raise FileNotFoundError(f"none of the {len(paths)} images is listed in {coco_path}")
    absent = len(coco.images) - len(images)
    if paths and absent:
        warnings.warn(f"{absent} of the images in {coco_path} were not given, and are left out", stacklevel=2)
    samples = []
    for path, image in images.items():
        annotations = coco.annotations(image) if with_annotations else []
        samples.append(Sample(str(path), UNKNOWN_SIZE, annotations, image.id))
    coco.angles.check()
    return Dataset(str(coco_path), "COCO", {NO_SPLIT: samples}, dict(coco.categories), coco.keypoint_names)


def _identify(paths: Sequence[Path], coco: CocoFile) -> dict[Path, CocoImage]:
    """Pairs the files in `paths` with the images that a COCO file lists.

    A pair must have the same file name. Among several of one name, the pair that shares the most parent folders wins.
    First each file chooses its best listed image, and then each listed image chooses the best file that chose it. A tie
    in either step is an error, unless better files have taken all the images that a file ties for.
    """
    index = _EndingIndex(coco.images)

    def ambiguous(path: Path) -> ValueError:
        return ValueError(f"{coco.path} does not tell {path} from another image of that name")

    candidates: dict[CocoImage, list[tuple[_Likeness, Path]]] = defaultdict(list)
    ties: dict[tuple[_Likeness, CocoImage], tuple[Path, list[CocoImage]]] = {}  # each tie once, by its first image
    for path in paths:
        likeness, best = index.most_alike(path)
        if len(best) > 1:
            ties.setdefault((likeness, best[0]), (path, best))
        elif best:
            candidates[best[0]].append((likeness, path))

    for (likeness, _), (path, images) in ties.items():
        if not all(image in candidates and max(candidates[image])[0] > likeness for image in images):
            raise ambiguous(path)

    identified = {}
    moved = []
    for image, ranked in candidates.items():
        ranked.sort(reverse=True)
        likeness, path = ranked[0]
        if len(ranked) > 1 and ranked[1][0] == likeness:
            raise ambiguous(path)
        identified[path] = image
        # Only the file name matches, although the COCO file also names a folder.
        if likeness.in_any_case == 1 and PurePosixPath(image.file_name).parent.name:
            _check_is_not_another_image(path, image, coco)
            moved.append(f"{path} for {image.file_name}")
    if moved:
        warnings.warn(f"{coco.path} lists images in another folder. Taking {moved[0]}, and so on", stacklevel=2)
    return identified


def _check_is_not_another_image(path: Path, image: CocoImage, coco: CocoFile) -> None:
    """Raises if the listed image lies in its own folder, near the COCO file or near `path`, and differs from `path`."""
    for folder in (Path(coco.path).parent, *path.absolute().parents):
        listed = folder / image.file_name
        if os.path.isfile(listed) and not filecmp.cmp(listed, path, shallow=False):
            raise ValueError(f"{coco.path} lists {listed}, and not {path}. Give the folder of the listed images")


class _EndingIndex:
    """Finds the listed images whose paths end most like a file's, without comparing the file with each of them."""

    def __init__(self, images: Iterable[CocoImage]) -> None:
        self._images: dict[_Endings, list[CocoImage]] = defaultdict(list)
        for image in images:
            for endings in _all_endings(PurePosixPath(image.file_name).parts):
                self._images[endings].append(image)

    def most_alike(self, path: Path) -> tuple[_Likeness, list[CocoImage]]:
        """Returns the greatest likeness, and the images that have it: none, unless the file's name is listed."""
        for endings in _all_endings(path.absolute().parts):
            if endings in self._images:
                in_any_case, exact = endings
                return _Likeness(len(in_any_case), len(exact)), self._images[endings]
        return _Likeness(0, 0), []


def _all_endings(parts: tuple[str, ...]) -> Iterator[_Endings]:
    """Yields each ending of a path in any case, with each exact ending that is no longer, by falling likeness."""
    folded = tuple(_fold(part) for part in parts)
    for start in range(len(parts)):
        for exact_start in range(start, len(parts) + 1):
            yield folded[start:], parts[exact_start:]


def _fold(name: str) -> str:
    """Returns a name in a form that ignores case, and how the file system encodes accents."""
    return unicodedata.normalize("NFC", name).casefold()
