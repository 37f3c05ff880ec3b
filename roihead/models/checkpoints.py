"""Reads checkpoints in the forms that people save them in, and loads them into a model."""

import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from .._files import require_file
from ..upgrades import check_format
from . import unpickling

CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".pkl", ".safetensors")  # the suffixes of checkpoint files
_STATE_DICT_KEYS = ("model", "state_dict", "model_state_dict")
_COMPILED_PREFIX = "_orig_mod."  # torch.compile puts this into the path of each module that it wraps
_RUNTIME_ATTRIBUTES = ("training", "scales", "map_levels", "cell_anchors")  # using a model changes these
_IMPLIED_TOLERANCE = 1e-3  # allows for rounding in a stored mean or anchor
_MAX_LISTED_NAMES = 4
_MAX_ERROR_CHARACTERS = 1000


@dataclass
class Checkpoint:
    """The contents of a checkpoint file.

    Attributes:
        state: the state dict.
        notes: whatever is stored beside the state dict.
        modules: if the file holds a whole pickled model, the attributes of each module, by the prefix of its keys.
    """

    path: str
    state: dict[str, Tensor]
    notes: dict[str, Any]
    modules: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: str) -> "Checkpoint":
        """Reads a state dict or a whole model, bare or under a key such as `model`. It runs no pickled code."""
        stored = _load(require_file(path))
        nested = []
        if isinstance(stored, dict):
            check_format(path, stored.get("roihead_format", 1))  # other people's files have no format number
            nested = [stored[key] for key in _STATE_DICT_KEYS if key in stored]
        # A state dict comes first, since a whole model beside it may be there for its architecture alone.
        state_dicts = [value for value in nested if not unpickling.is_module(value)]
        whole_models = [value for value in nested if unpickling.is_module(value)]

        for candidate in [*state_dicts, *whole_models, stored]:
            state = _find_tensors(candidate)
            if state:
                modules = unpickling.module_attributes(candidate)
                modules = {prefix.replace(_COMPILED_PREFIX, ""): attributes for prefix, attributes in modules.items()}
                notes = {} if candidate is stored else stored
                return cls(path, state, notes, modules)

        content = nested[0] if nested else stored
        if isinstance(content, unpickling.Inert):
            raise ValueError(f"{path} holds a pickled {content.name}, with no tensors. Save the model's state_dict()")
        message = f"{path} has no state dict: bare, under `model` or under `state_dict`."
        if isinstance(stored, dict) and stored:
            message += f" Its keys are {_list_a_few(map(str, stored))}"
        raise ValueError(message)

    def strip_prefix(self, model_keys: Collection[str]) -> None:
        """Removes what DDP or Lightning put in front of the keys. `model_keys` are some or all of the model's."""
        prefix = self._find_prefix(set(model_keys))
        outside = [key for key in self.state if not key.startswith(prefix)]
        if outside:
            warnings.warn(
                f"{self.path} has tensors outside {prefix!r}, which go unused: {_list_a_few(outside)}", stacklevel=2
            )
        self.state = _within_prefix(self.state, prefix)
        self.modules = _within_prefix(self.modules, prefix)

    def _find_prefix(self, model_keys: set[str]) -> str:
        """Returns the prefix under which the checkpoint has most of `model_keys`."""
        counts: Counter[str] = Counter()
        for key in self.state:
            # Try the prefix before each name in the key: "", "a." and "a.b." for "a.b.c".
            name_starts = [0] + [dot.end() for dot in re.finditer(r"\.", key)]
            counts.update(key[:start] for start in name_starts if key[start:] in model_keys)
        if not counts:
            return ""
        max_count = max(counts.values())
        best = [prefix for prefix, count in counts.items() if count == max_count]
        if len(best) > 1:
            raise ValueError(
                f"{self.path} holds a model under each of {_list_a_few(map(repr, best))}. Save only one model"
            )
        return best[0]

    def drop_implied(self, implied: Mapping[str, Tensor]) -> None:
        """Removes the tensors that only repeat a config's values, and warns of any that disagree with the config.

        `implied` has the config's value for each key that a checkpoint may repeat.
        """
        disagreeing = []
        for key, expected in implied.items():
            if key in self.state:
                stored = self.state.pop(key).flatten().float()
                same_size = stored.numel() == expected.numel()
                if not (same_size and torch.allclose(stored, expected.flatten(), atol=_IMPLIED_TOLERANCE)):
                    disagreeing.append(key)
        if disagreeing:
            warnings.warn(
                f"{self.path} disagrees with the config, which wins, on {_list_a_few(disagreeing)}", stacklevel=2
            )

    def drop_unused(self, model_keys: Collection[str]) -> None:
        """Removes the tensors that the model lacks, with a warning."""
        # A BatchNorm's num_batches_tracked is only a counter, so dropping it needs no warning.
        unused = [key for key in self.state if key not in model_keys and "num_batches" not in key]
        if unused:
            warnings.warn(f"{len(unused)} tensors of {self.path} go unused: {_list_a_few(unused)}", stacklevel=2)
        self.state = {key: tensor for key, tensor in self.state.items() if key in model_keys}

    def load_into(self, model: nn.Module, name: str, stored_keys: Mapping[str, str] | None = None) -> None:
        """Loads the tensors into `model`, or raises an error that lists those that do not fit.

        Args:
            name: the model's name, for messages.
            stored_keys: the checkpoint's key for each key of the model, if the checkpoint names its tensors otherwise.
        """
        stored_keys = stored_keys or {}
        state = self._state_with_model_keys(stored_keys)
        expected = model.state_dict()
        wrong_shape = [key for key in state if key in expected and state[key].shape != expected[key].shape]
        # This plain dict lacks the version numbers of a real state dict. torchvision's layers then assume an old
        # version, and so also accept the keys of torchvision's older releases.
        loadable = {key: tensor for key, tensor in state.items() if key not in wrong_shape}
        try:
            missing, unexpected = model.load_state_dict(loadable, strict=False)
        except RuntimeError as error:  # a wrong shape under a key of an older torchvision
            raise ValueError(f"{self.path} does not fit {name}. {str(error)[:_MAX_ERROR_CHARACTERS]}") from error

        problems = {
            "of another shape": [
                f"{stored_keys.get(key, key)} is {list(state[key].shape)}, not {list(expected[key].shape)}"
                for key in wrong_shape
            ],
            "missing": [
                f"{stored_keys.get(key, key)} {list(expected[key].shape)}" for key in missing if key not in wrong_shape
            ],
            "not in the model": [f"{key} {list(state[key].shape)}" if key in state else key for key in unexpected],
        }
        lines = [
            f"  {len(tensors)} {problem}: {_list_a_few(tensors)}" for problem, tensors in problems.items() if tensors
        ]
        if lines:
            raise ValueError(
                "\n".join([f"{self.path} does not fit {name}. Name the model that it was saved from", *lines])
            )
        self._warn_of_other_settings(model, name)

    def _state_with_model_keys(self, stored_keys: Mapping[str, str]) -> dict[str, Tensor]:
        """Returns the state under the model's keys. One stored tensor may serve a layer that the model holds twice."""
        renamed_keys = set(stored_keys.values())
        state = {key: tensor for key, tensor in self.state.items() if key not in renamed_keys}
        for model_key, stored_key in stored_keys.items():
            if stored_key in self.state:
                state[model_key] = self.state[stored_key]
        return state

    def _warn_of_other_settings(self, model: nn.Module, name: str) -> None:
        """Warns if a whole pickled model has other sizes, anchors or thresholds than `model`."""
        differences: list[str] = []
        for path, module in model.named_modules():
            differences += _attribute_differences(self.modules.get(f"{path}.", {}), module, path)
        if differences:
            warnings.warn(
                f"only the tensors of {self.path} are used, and its model differs from {name}: "
                f"{_list_a_few(differences)}. To keep the stored settings, give a file.py:factory that builds the "
                "model as training did",
                stacklevel=2,
            )


def _find_tensors(stored: Any) -> dict[str, Tensor]:
    """Returns the tensors of a state dict or a pickled model. For anything else it returns an empty dict."""
    if unpickling.is_module(stored):
        stored = unpickling.state_dict_of(stored)
    if not isinstance(stored, dict):
        return {}
    return {str(key).replace(_COMPILED_PREFIX, ""): value for key, value in stored.items() if isinstance(value, Tensor)}


def _within_prefix(items: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in items.items() if key.startswith(prefix)}


def _attribute_differences(stored_attributes: dict[str, Any], live: object, path: str) -> Iterator[str]:
    """Yields a phrase for each public attribute of `live` that was pickled with another value."""
    for name, value in vars(live).items():
        if name not in stored_attributes or name in _RUNTIME_ATTRIBUTES or name.startswith("_"):
            continue
        stored = stored_attributes[name]
        # An unpickled object is an `unpickling.Inert`, which has its attributes in `state`.
        nested_attributes = getattr(stored, "state", None)
        if isinstance(nested_attributes, dict) and hasattr(value, "__dict__"):  # an object, such as a box coder
            yield from _attribute_differences(nested_attributes, value, f"{path}.{name}")
            continue
        stored_value = _comparable(unpickling.arrays_to_tensors(stored))
        live_value = _comparable(value)
        if stored_value != live_value:
            yield f"{path}.{name} is {stored_value}, not {live_value}"


def _comparable(value: Any) -> Any:
    """Returns the value as numbers, text, lists and dicts. All other objects come out equal."""
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist()
    if type(value) is dict:
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    if isinstance(value, float):
        return round(value, 6)  # rounding makes a float32 equal to the float64 that it came from
    return value if isinstance(value, int | str | None) else "an object"


def _load(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if path.suffix.lower() == ".pkl" and not zipfile.is_zipfile(path):  # detectron2's model zoo
            with path.open("rb") as file:
                # latin1 reads the NumPy arrays that Python 2 pickled.
                stored = unpickling.load(file, encoding="latin1")
            if not isinstance(stored, int):  # torch's older format starts with a pickled magic number
                return unpickling.arrays_to_tensors(stored)
        if not _is_torchscript(path):
            return unpickling.load_torch_file(path)
    except Exception as error:  # a damaged file can raise nearly anything
        raise ValueError(
            f"{path} is damaged, cut short or not a checkpoint. Copy it, or torch.save it, again"
        ) from error
    raise ValueError(f"{path} is a TorchScript file, which is code. Save the model's state_dict()")


def _is_torchscript(path: Path) -> bool:
    """Returns whether the file is TorchScript, which torch.load would hand to torch.jit.load, and so run."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _list_a_few(names: Iterable[str]) -> str:
    names = list(names)
    if len(names) > _MAX_LISTED_NAMES:
        names = [*names[:_MAX_LISTED_NAMES], "..."]
    return "; ".join(names)
