"""From another library's config and checkpoint to a detector."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._files import PathLike
from ..converters.builder import build, renamed, stored_keys
from ..converters.description import Description
from ..converters.detectron2 import config as detectron2
from ..converters.detectron2 import lazy
from ..converters.detectron2.lazy_file import is_lazy, read_lazy
from ..converters.detectron2.yaml_file import config_within, read_detectron2
from ..converters.mmdetection import config as mmdetection
from ..converters.mmdetection.python_file import read_mmdetection
from ..converters.settings import UnsupportedSetting
from ..detector import Detector
from .checkpoints import CHECKPOINTS, Checkpoint


def read_config(
    path: Path, holder: Checkpoint | None = None, ignore: Sequence[str] = (), checkout: PathLike | None = None
) -> dict[str, Any]:
    """As plain data, without the keys to `ignore`."""
    if path.suffix.lower() in CHECKPOINTS:
        config = config_within(holder or Checkpoint.read(str(path)))
    elif path.suffix.lower() != ".py":
        config = read_detectron2(path)
    else:
        config = read_lazy(path, Path(checkout) if checkout else None) if is_lazy(path) else read_mmdetection(path)
    for key in ignore:
        config = _without(config, key.strip().split("."), f"--ignore names {key}, but {path} has no such key")
    return config


def _without(section: Any, names: list[str], problem: str) -> Any:
    """A copy. An item of a list becomes None, so that the others keep their keys."""
    is_list = isinstance(section, list | tuple)
    items = dict(enumerate(section) if is_list else section if isinstance(section, dict) else {})
    if not (found := [name for name in items if str(name) == names[0]]):
        raise ValueError(problem)
    items[found[0]] = _without(items[found[0]], names[1:], problem) if names[1:] else None
    return list(items.values()) if is_list else items


def describe(path: Path, config: dict[str, Any]) -> Description:
    model = config.get("model")
    reader: Any = detectron2 if path.suffix.lower().startswith(".y") else mmdetection
    try:
        description: Description = (lazy if isinstance(model, dict) and "_target_" in model else reader).describe(
            config
        )
    except UnsupportedSetting as error:
        start = f"in {path}, " if len(error.reasons) == 1 else f"{path} has {len(error.reasons)} unsupported keys:\n  "
        error.args = (start + "\n  ".join(error.reasons.values()),)
        raise error from None
    return description


def from_config(
    path: Path, config: dict[str, Any], checkpoint: Checkpoint | None, is_vouched_for: bool = False
) -> tuple[Detector, list[str] | None]:
    """And its class names. Where keys were ignored, the tensors that go unused only get a warning."""
    detector = build(description := describe(path, config))
    if checkpoint:
        keys = stored_keys(detector, description.renames)
        known = {*keys, *keys.values()}
        state = {renamed(key, description.updates): value for key, value in checkpoint.state.items()}
        checkpoint.state = {key: state[key] for key in state if key in known or not re.search(description.unused, key)}
        checkpoint.strip_prefix(known)
        # Once it has been fine-tuned here, its checkpoints have our keys.
        is_ours = len(checkpoint.state.keys() & keys) > len(checkpoint.state.keys() & keys.values())
        checkpoint.drop_implied(description.implied)
        if is_vouched_for:
            checkpoint.drop_others(known)
        checkpoint.load_into(detector, str(path), None if is_ours else keys)
    notes = checkpoint.notes if checkpoint else {}
    names = notes.get("class_names") or mmdetection.class_names(
        config, notes.get("meta"), detector.roi_heads.num_classes
    )
    return detector, names
