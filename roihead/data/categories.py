"""Matches a model's labels with the categories of a label file."""

from collections.abc import Sequence

from .._files import PathLike
from ..structures.dataset import Category
from .labels.coco_file import normalise_id


def match_categories(
    categories: Sequence[Category],
    source: PathLike,
    num_classes: int | None,
    background: int,
    class_names: Sequence[str] | None = None,
) -> dict[int, Category]:
    """Returns the category of each of a model's labels (its class indices), other than the background.

    The first of three rules that applies is used:

    1. By name, if the model has every category of the file, or the file has every class of the model.
    2. In order, if the file has exactly one category for each class.
    3. By id, if the background is label 0 and every category's id is a valid label, as with torchvision's 91 classes.

    Args:
        categories: as the label file lists them.
        source: the label file, for messages.
        num_classes: the model's number of classes with the background, or None if its metadata does not say.
        background: the label of the model's background.
        class_names: the model's name for each label, if it has names.
    """
    num_classes = num_classes or len(class_names or ()) or len(categories) + 1
    labels = [label for label in range(num_classes) if label != background]
    model_names = [name.casefold() for name in class_names or ()]
    categories_by_name = {category.name.casefold(): category for category in categories}
    by_name = {
        label: categories_by_name[name]
        for label, name in enumerate(model_names)
        if label != background and name in categories_by_name
    }
    has_unique_names = len(categories_by_name) == len(categories)
    model_knows_every_category = categories_by_name.keys() <= set(model_names)
    file_has_every_class = len(by_name) == len(labels)
    if class_names and has_unique_names and (model_knows_every_category or file_has_every_class):
        return by_name

    ids = [normalise_id(category.id) for category in categories]
    if len(categories) == len(labels):
        matched = dict(zip(labels, categories, strict=True))
    elif background == 0 and all(id in range(num_classes) for id in ids):
        matched = {int(id): category for id, category in zip(ids, categories, strict=True) if id != background}
    else:
        raise ValueError(
            f"{source} has {len(categories)} categories, and the model {len(labels)} classes. "
            "Export it with --classes, so that they can be matched by name"
        )
    # Rules 2 and 3 ignore names, so check that the result does not contradict a name that both sides have.
    for label, category in by_name.items():
        if label not in matched or matched[label].name.casefold() != model_names[label]:
            raise ValueError(
                f"{source} and the model share only some names, and put {category.name!r} in different "
                "places. Give both the same names"
            )
    return matched
