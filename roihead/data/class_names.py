"""Reads the class names that a user gives with `--classes`."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

import yaml

from .._files import read_text
from ..structures.label_names import names_by_label
from .categories import UNUSED_CLASS, match_categories
from .labels.builder import nested_too_deeply
from .labels.coco_file import CocoFile

_FILE_SUFFIXES = (".txt", ".names", ".json", ".csv", ".yaml", ".yml")


def parse_class_names(argument: str, num_classes: int, background: int) -> list[str]:
    """Returns the names by label, from a list with commas, a file of names or a COCO file.

    The background's name may be left out.
    """
    is_file = _names_a_file(argument)
    contents = _read_file(Path(argument)) if is_file else argument.split(",")
    if isinstance(contents, CocoFile):
        names = [UNUSED_CLASS] * num_classes
        names[background] = "background"
        for label, category in match_categories(contents.categories, argument, num_classes, background).items():
            names[label] = category.name
        return names

    names = [name.strip() for name in contents if name.strip()]
    try:
        return names_by_label(names, num_classes, background, "--classes")
    except ValueError as error:
        if is_file and len(names) == 1:
            raise ValueError(f"{error}. Put one name on each line") from error
        raise


def parse_label_classes(argument: str) -> list[str]:
    """Returns the names for labels that have none, from a list with commas, a file of names or a COCO file."""
    contents = _read_file(Path(argument)) if _names_a_file(argument) else argument.split(",")
    if isinstance(contents, CocoFile):
        return [category.name for category in contents.categories]
    return [name.strip() for name in contents if name.strip()]


def _names_a_file(argument: str) -> bool:
    return argument.lower().endswith(_FILE_SUFFIXES) or ("," not in argument and Path(argument).is_file())


def _read_file(path: Path) -> list[str] | CocoFile:
    """Returns the names in a text, CSV, JSON or YAML file, or the parsed file if it is a COCO file."""
    text = read_text(path)
    suffix = path.suffix.lower()
    if suffix == ".csv":
        return _read_csv(text, path)
    if suffix not in (".json", ".yaml", ".yml"):
        return text.splitlines()
    try:
        # BaseLoader leaves a class called `no` or `007` as text.
        contents: Any = json.loads(text) if suffix == ".json" else yaml.load(text, yaml.BaseLoader)
    except RecursionError as error:
        raise nested_too_deeply(path) from error
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if isinstance(contents, dict) and "categories" in contents:
        return CocoFile(path)
    names = contents.get("names") if isinstance(contents, dict) else contents
    if isinstance(names, dict) and all(key.isdecimal() for key in names):
        names = [names[key] for key in sorted(names, key=int)]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{path} is not a COCO file, and has no list of names: bare, or under `names`")
    return names


def _read_csv(text: str, path: Path) -> list[str]:
    """Returns the cells of a spreadsheet that has a single column or a single row."""
    # Every second piece lies between quotes. The separator is the commonest candidate in the other pieces.
    outside_quotes = "".join(text.split('"')[::2])
    separator = max(",;\t", key=outside_quotes.count)
    # Excel may start the file with a line such as `sep=;`, which is not a name.
    lines = io.StringIO(re.sub(r"\Asep=.\s", "", text), newline=None)
    try:
        table = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    rows = [[cell for cell in row if cell.strip()] for row in table]
    rows = [row for row in rows if row]
    if len(rows) > 1 and any(len(row) > 1 for row in rows):
        raise ValueError(f"{path} has several columns. Put one name on each line, with no heading")
    return [cell for row in rows for cell in row]
