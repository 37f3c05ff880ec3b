"""Turns the class names that a user lists into a name for each label."""

from collections.abc import Iterable

_BACKGROUND_NAMES = ("background", "bg")


def background_label(num_classes: int, background_last: bool) -> int:
    """Returns the background's label. `num_classes` counts the background."""
    return num_classes - 1 if background_last else 0


def names_by_label(names: Iterable[str], num_classes: int, background: int, argument: str = "class_names") -> list[str]:
    """Returns a name for each label. The background's name may be left out.

    Args:
        num_classes: the model's classes, counting the background.
        background: the background's label.
        argument: what messages call the names.
    """
    if isinstance(names, str | dict | set):
        raise TypeError(f"{argument} must list the names in the order of their labels, but is a {type(names).__name__}")
    listed = [str(name) for name in names]
    background_labels = [label for label, name in enumerate(listed) if name.strip("_").lower() in _BACKGROUND_NAMES]
    if len(listed) == num_classes - 1 and not background_labels:
        listed.insert(background, "background")
    if len(listed) != num_classes:
        message = f"{argument} has {len(listed)} names"
        if background_labels:
            message += ", one of them the background"
        raise ValueError(f"{message}, but the model has {num_classes - 1} classes and the background")
    if background_labels and background not in background_labels:
        raise ValueError(
            f"{argument} gives the background the label {background_labels[0]}, but the model's is {background}. "
            "Leave it out"
        )
    return listed


def fitting_names(model: object, num_classes: int) -> list[str] | None:
    """Returns the names that `load_model` gave a model, unless it has since got another number of classes."""
    names = getattr(model, "class_names", None)
    return names if isinstance(names, list) and len(names) == num_classes else None
