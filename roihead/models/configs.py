"""Builds a detector from another library's config, and loads that library's checkpoint into it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._files import PathLike
from ..converters.builder import build
from ..converters.description import CheckpointKeys, Description
from ..converters.detectron2 import config as detectron2_yaml
from ..converters.detectron2 import lazy as detectron2_lazy
from ..converters.detectron2.lazy_file import is_lazy_config, read_lazy_config
from ..converters.detectron2.yaml_file import read_yaml_config
from ..converters.keys import apply_renames, library_keys
from ..converters.mmdetection import config as mmdetection
from ..converters.mmdetection.embedded_config import read_embedded_config
from ..converters.mmdetection.python_file import read_python_config
from ..converters.nesting import check_nesting, is_from_nesting, too_deep
from ..converters.settings import UnsupportedSetting
from ..detector import Detector
from .checkpoints import CHECKPOINT_SUFFIXES, UNDESCRIBED_KEY, Checkpoint


def read_config(
    path: Path,
    loaded_checkpoint: Checkpoint | None = None,
    ignore: Sequence[str] = (),
    checkout: PathLike | None = None,
) -> dict[str, Any]:
    """Returns the config in a YAML file, a Python file or an MMDetection checkpoint, as plain data.

    Args:
        loaded_checkpoint: if `path` is a checkpoint that the caller has read already, that checkpoint.
        ignore: dotted keys to leave out, such as "MODEL.RPN.EXTRA".
        checkout: detectron2's source, for a config that reads the files of its model zoo.
    """
    try:
        config = _read_file(path, loaded_checkpoint, checkout)
    except (RecursionError, ValueError) as error:
        if is_from_nesting(error):
            raise too_deep(path) from None
        raise
    check_nesting(config, path)
    for key in ignore:
        try:
            config = _without_key(config, key.strip().split("."))
        except KeyError:
            raise ValueError(f"--ignore names {key}, but {path} has no such key") from None
    return config


def _read_file(path: Path, loaded_checkpoint: Checkpoint | None, checkout: PathLike | None) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if loaded_checkpoint or suffix in CHECKPOINT_SUFFIXES:
        checkpoint = loaded_checkpoint or Checkpoint.read(str(path))
        if UNDESCRIBED_KEY in checkpoint.notes:
            raise ValueError(
                f"{checkpoint.path} holds only weights, since roihead.save could not describe its model: "
                f"{checkpoint.notes[UNDESCRIBED_KEY]}. Give a file.py:factory that builds the model as MODEL, and "
                f"--weights {checkpoint.path}"
            )
        return read_embedded_config(checkpoint.notes.get("meta"), checkpoint.path)
    if suffix != ".py":
        return read_yaml_config(path)
    if is_lazy_config(path):
        return read_lazy_config(path, Path(checkout) if checkout else None)
    return read_python_config(path)


def _without_key(section: Any, key_path: list[str]) -> Any:
    """Returns a copy with None at `key_path`, so that the other items of a list keep their indices."""
    is_list = isinstance(section, list | tuple)
    if is_list:
        items = dict(enumerate(section))
    elif isinstance(section, dict):
        items = dict(section)
    else:
        raise KeyError(key_path[0])
    keys_by_name = {str(key): key for key in items}
    key = keys_by_name[key_path[0]]
    items[key] = _without_key(items[key], key_path[1:]) if len(key_path) > 1 else None
    return list(items.values()) if is_list else items


def describe(path: Path, config: dict[str, Any]) -> Description:
    """Returns the description of the config that was read from `path`. An error lists every unsupported key."""
    model = config.get("model")
    try:
        if isinstance(model, dict) and "_target_" in model:
            return detectron2_lazy.describe(config)
        if path.suffix.lower() in (".yaml", ".yml"):
            return detectron2_yaml.describe(config)
        return mmdetection.describe(config)
    except UnsupportedSetting as error:
        reasons = list(error.reasons.values())
        if len(reasons) == 1:
            message = f"in {path}, {reasons[0]}"
        else:
            message = "\n  ".join([f"{path} has {len(reasons)} unsupported keys:", *reasons])
        error.args = (message,)
        raise error from None


def from_config(
    path: Path, config: dict[str, Any], checkpoint: Checkpoint | None, allow_unused_tensors: bool = False
) -> tuple[Detector, list[str] | None]:
    """Returns the config's detector with the checkpoint's weights, and its class names if they are known.

    Args:
        allow_unused_tensors: whether a tensor that the checkpoint has and the model lacks gets only a warning, as it
            should when the user has told roihead to ignore a part of the config.
    """
    description = describe(path, config)
    detector = build(description)
    notes = {}
    if checkpoint is not None:
        _load_weights(detector, checkpoint, description.checkpoint_keys, str(path), allow_unused_tensors)
        notes = checkpoint.notes
    class_names = notes.get("class_names")
    if not class_names:
        class_names = mmdetection.find_class_names(config, notes.get("meta"), detector.roi_heads.num_classes)
    return detector, class_names


def _load_weights(
    detector: Detector, checkpoint: Checkpoint, rules: CheckpointKeys, model_name: str, allow_unused_tensors: bool
) -> None:
    """Loads a checkpoint that has the library's keys or, if it was fine-tuned in roihead, our keys.

    This also changes `checkpoint.state`, from which it removes the tensors that the detector does not use.
    """
    library_key_by_ours = library_keys(detector, rules.renames)
    our_keys = set(library_key_by_ours)
    their_keys = set(library_key_by_ours.values())
    known_keys = our_keys | their_keys
    state = {}
    for stored_key, tensor in checkpoint.state.items():
        key = apply_renames(stored_key, rules.older_release_renames)
        if key in known_keys or not re.search(rules.unused, key):
            state[key] = tensor
    checkpoint.state = state
    checkpoint.strip_prefix(known_keys)
    checkpoint.fold_pruning_masks(known_keys)

    stored_keys = set(checkpoint.state)
    # Some keys are the same in both namings, so the naming with more matches wins.
    has_our_keys = len(stored_keys & our_keys) > len(stored_keys & their_keys)
    checkpoint.drop_implied(rules.implied)
    if allow_unused_tensors:
        checkpoint.drop_unused(known_keys)
    checkpoint.load_into(detector, model_name, stored_keys=None if has_our_keys else library_key_by_ours)
