"""Class names as a user gives them."""

from pathlib import Path

from .files import read_text

_SUFFIXES = (".txt", ".names", ".json", ".csv", ".yaml", ".yml")
_BACKGROUND = ("background", "bg")


def parse_class_names(given: str, num_classes: int, background: int) -> list[str]:
    """The names by label, from a COCO file, a file with one on each line, or a list with commas.

    The background's may be left out.
    """
    if given.lower().endswith(".json"):
        from .coco import CocoFile

        listed = CocoFile(given)
        names = {label: category["name"] for label, category in listed.by_label(num_classes, background).items()}
        return [names.get(label, "background" if label == background else "unused") for label in range(num_classes)]
    is_file = given.lower().endswith(_SUFFIXES) or ("," not in given and Path(given).is_file())
    parts = [name.strip() for name in (read_text(given).splitlines() if is_file else given.split(",")) if name.strip()]
    has_background = any(name.strip("_").lower() in _BACKGROUND for name in parts)
    if len(parts) == num_classes - 1 and not has_background:
        parts.insert(background, "background")
    if len(parts) != num_classes:
        advice = ". Put one name on each line" * (is_file and len(parts) == 1)
        raise ValueError(
            f"--classes has {len(parts)} names{', one of them the background' * has_background}, but the model has "
            f"{num_classes - 1} classes and the background{advice}"
        )
    return parts
