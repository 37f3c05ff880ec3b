"""Names the files that `roihead detect` writes for each input."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

_MAX_STEM_BYTES = 230  # a file's name may have 255 bytes, and this leaves room for a number and a suffix
# Matches what a list of images, an XML file or Windows cannot hold in a name, and what would hide it or end it early.
_UNPORTABLE = re.compile(r'[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff/\\:*?"<>|]|^[\s.#]|\s$')
# A label file with one of these stems would be taken for a list of classes, or for results.
_RESERVED_STEMS = ("classes", "labels", "class_names", "results")


def mirrored_stems(files: Sequence[Path], arguments: Sequence[Path]) -> list[str]:
    """Returns each file's path without its suffix, below the deepest folder that holds all the command's `arguments`.

    Files of one folder that differ only in their suffix keep it. Names that are still equal, in any case or once they
    are shortened, get -2, -3 and so on.
    """
    if not files:
        return []
    root = os.path.commonpath([os.path.abspath(path if path.is_dir() else path.parent) for path in arguments])
    names = [os.path.relpath(file, root) for file in files]
    stems = [os.path.splitext(name)[0] for name in names]
    counts = Counter(stem.casefold() for stem in stems)
    wanted = [_shorten(stem if counts[stem.casefold()] == 1 else name) for stem, name in zip(stems, names, strict=True)]
    return _numbered(wanted)


def flat_stems(stems: Sequence[str]) -> list[str]:
    """Returns a stem for each image of a data set, whose images share one folder.

    It is the file's own stem wherever that will do, since labelling tools find their images by name.
    """
    wanted = [_shorten(_UNPORTABLE.sub("_", stem)) for stem in short_stems(stems)]
    return _numbered([f"{stem}_" if stem.lower() in _RESERVED_STEMS else stem for stem in wanted])


def _numbered(wanted: Sequence[str]) -> list[str]:
    """Adds -2, -3 and so on to the stems that a file system may take for an earlier one."""
    taken = {_folded(stem) for stem in wanted}
    last_numbers: dict[str, int] = {}
    unique = []
    for stem in wanted:
        folded = _folded(stem)
        if folded in last_numbers:
            number = last_numbers[folded] + 1
            while f"{folded}-{number}" in taken:
                number += 1
            last_numbers[folded] = number
            taken.add(f"{folded}-{number}")
            unique.append(f"{stem}-{number}")
        else:
            last_numbers[folded] = 1
            unique.append(stem)
    return unique


def short_stems(stems: Sequence[str]) -> list[str]:
    """Returns the stems without their folders, except where two would then be equal."""
    names = [PurePosixPath(stem).name for stem in stems]
    counts = Counter(names)
    return [name if counts[name] == 1 else stem for name, stem in zip(names, stems, strict=True)]


def _folded(stem: str) -> str:
    return unicodedata.normalize("NFC", stem).casefold()


def _shorten(stem: str) -> str:
    folder, name = os.path.split(stem)
    while len(os.fsencode(name)) > _MAX_STEM_BYTES:
        name = name[:-1]
    return os.path.join(folder, name)
