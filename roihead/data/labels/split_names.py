"""Which split a name stands for, and which split gets an image that several claim."""

import re
from collections.abc import Collection, Mapping

from ...structures.dataset import NO_SPLIT

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval", "valminusminival"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "minival", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
_FILLER = "(?:set|dataset|data|split|list|files|images|imgs|labels)"
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLIT_WORD = re.compile(f"({'|'.join(_SPLIT_WORDS)}){_FILLER}?")
# Names such as "val", "train2017", "test_list" and Ultralytics' "autosplit_train".
_PLAIN_NAME = re.compile(rf"(?:autosplit_)?(?:{'|'.join(_SPLIT_WORDS)}|train[-_]val|dev)[-_ ]?{_FILLER}?\d*")
_DEV_NAME = re.compile(rf"dev[-_ ]?{_FILLER}?\d*")  # in a longer name, such as "test-dev", the word means no split
_LAST_SPLIT_WORD = re.compile(rf"[-_. ](?:{'|'.join(_SPLIT_WORDS)})$")
_BY_PRECEDENCE = ("val", "test", "train")


def split_named(name: str) -> str:
    """Returns the split that one file's or folder's name stands for, or `NO_SPLIT`. The last split word decides."""
    if _DEV_NAME.fullmatch(name.lower()):
        return "val"
    matches = [_SPLIT_WORD.fullmatch(word.lower()) for word in _WORD.findall(name)]
    splits = [_SPLIT_WORDS[match[1]] for match in matches if match]
    if not splits:
        return NO_SPLIT
    if splits[-2:] == ["train", "val"]:  # as in "train_val"
        return "train"
    return splits[-1]


def is_plain_split_name(name: str) -> bool:
    """Tells whether a name says no more than a split, unlike "training_run" or "test_tubes"."""
    return bool(_PLAIN_NAME.fullmatch(name.lower()))


def prefix_of_split_name(name: str) -> str:
    """Returns "pets" for a name such as "pets_train", and "" for one that does not end with a split."""
    match = _LAST_SPLIT_WORD.search(name.lower())
    return name[: match.start()] if match else ""


def winning_split(splits: Collection[str]) -> str:
    """Returns which of several splits gets an image. Validation comes first, and training last."""
    return next((split for split in _BY_PRECEDENCE if split in splits), NO_SPLIT)


def one_split_each(images_by_split: Mapping[str, Collection[str]]) -> dict[str, str]:
    """Returns each image's split, from lists that may overlap.

    Validation and then the test split take their images back from other lists. But a list that has all the training
    images holds nothing out, so those stay training images.
    """
    training = set(images_by_split.get("train", ()))
    splits = {image: split for split, images in images_by_split.items() for image in images}
    for split in reversed(_BY_PRECEDENCE):
        images = images_by_split.get(split, ())
        kept = training if training.issubset(images) else set()
        splits.update({image: split for image in images if split == "train" or image not in kept})
    return splits
