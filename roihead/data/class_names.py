"""Class names as a user gives them."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

import yaml

from .._files import read_text
from .coco import CocoFile

_SUFFIXES = (".txt", ".names", ".json", ".csv", ".yaml", ".yml")


def parse_class_names(given: str, num_classes: int, background: int) -> list[str]:
    """The names by label, from a list with commas, a file of names or a COCO file. The background's may be left out."""
    is_file = given.lower().endswith(_SUFFIXES) or ("," not in given and Path(given).is_file())
    stored = _read(Path(given)) if is_file else given.split(",")
    if isinstance(stored, CocoFile):
        found = {label: category["name"] for label, category in stored.by_label(num_classes, background).items()}
        return [found.get(label, "background" if label == background else "unused") for label in range(num_classes)]
    names = [name.strip() for name in stored if name.strip()]
    backgrounds = [label for label, name in enumerate(names) if name.strip("_").lower() in ("background", "bg")]
    if len(names) == num_classes - 1 and not backgrounds:
        names.insert(background, "background")
    if len(names) != num_classes:
        advice = ". Put one name on each line" * (is_file and len(names) == 1)
        raise ValueError(
            f"--classes has {len(names)} names{', one of them the background' * bool(backgrounds)}, but the model has "
            f"{num_classes - 1} classes and the background{advice}"
        )
    if backgrounds and background not in backgrounds:
        raise ValueError(
            f"--classes gives the background the label {backgrounds[0]}, but the model's is {background}. Leave it out"
        )
    return names


def _one_list(text: str, path: Path) -> list[str]:
    """A spreadsheet's one column or one row."""
    separator = max(",;\t", key="".join(text.split('"')[::2]).count)
    lines = io.StringIO(re.sub(r"\Asep=.\s", "", text), newline=None)  # Excel's hint
    try:
        table = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    rows = [cells for row in table if (cells := [cell for cell in row if cell.strip()])]
    if len(rows) > 1 and max(map(len, rows)) > 1:
        raise ValueError(f"{path} has several columns. Put one name on each line, with no heading")
    return [cell for row in rows for cell in row]


def _read(path: Path) -> list[str] | CocoFile:
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".csv":
        return _one_list(text, path)
    if suffix not in (".json", ".yaml", ".yml"):
        return text.splitlines()
    try:
        # BaseLoader leaves a class called `no` or `007` as text.
        stored: Any = json.loads(text) if suffix == ".json" else yaml.load(text, yaml.BaseLoader)
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if isinstance(stored, dict) and "categories" in stored:
        return CocoFile(path)
    names = stored.get("names") if isinstance(stored, dict) else stored
    if isinstance(names, dict) and all(key.isdecimal() for key in names):
        names = [names[key] for key in sorted(names, key=int)]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{path} is not a COCO file, and has no list of names: bare, or under `names`")
    return names
