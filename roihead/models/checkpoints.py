"""Reads checkpoints in the forms that people save them in, and loads them into a model."""

import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._files import require_file
from .._hub import CHECKPOINT_SUFFIXES as CHECKPOINT_SUFFIXES
from .._hub import local_checkpoint
from ..upgrades import check_format
from . import unpickling
from .saved.settings import SETTINGS_KEY, read_settings
from .weights_file import read_weights

UNDESCRIBED_KEY = "roihead_undescribed"  # holds the reason why `roihead.save` could not describe the model
_STATE_DICT_KEYS = ("model", "state_dict", "model_state_dict")
_COMPILED_PREFIX = "_orig_mod."  # torch.compile puts this into the path of each module that it wraps
_QUANTISATION_KEY = re.compile(r"weight_fake_quant|activation_post_process|_packed_params|\.zero_point$")
_IMPLIED_TOLERANCE = 1e-3  # allows for rounding in a stored mean or anchor
_MAX_LISTED_NAMES = 4
_MAX_ERROR_CHARACTERS = 1000


@dataclass
class Checkpoint:
    """The contents of a checkpoint file.

    Attributes:
        state: the state dict.
        notes: whatever is stored beside the state dict.
        modules: if the file holds a whole pickled model or is from `roihead.save`, the attributes of each module, by
            the prefix of its keys.
        prefix: the user's choice among several models in the file, ending in a dot unless it is empty. Or None.
    """

    path: str
    state: dict[str, Tensor]
    notes: dict[str, Any]
    modules: dict[str, dict[str, Any]] = field(default_factory=dict)
    prefix: str | None = None

    @classmethod
    def read(cls, path: str, prefix: str | None = None) -> "Checkpoint":
        """Reads a state dict or a whole model, bare or under a key such as `model`. It runs no pickled code.

        Args:
            path: a file, or an hf:// address.
            prefix: picks one of several models: how its keys begin, or the file's entry that holds it.
        """
        stored = _load(require_file(local_checkpoint(path)))
        if prefix is None:
            return cls._find_model(path, stored, _STATE_DICT_KEYS)
        name = prefix.removesuffix(".")
        has_entry = isinstance(stored, dict) and bool(_find_tensors(stored.get(name)))
        checkpoint = cls._find_model(path, stored, [name] if has_entry else _STATE_DICT_KEYS)
        checkpoint.prefix = f"{name}." if name else ""
        chosen = {key: tensor for key, tensor in checkpoint.state.items() if key.startswith(checkpoint.prefix)}
        if not chosen and not has_entry:
            first_names = dict.fromkeys(key.partition(".")[0] for key in checkpoint.state)
            raise ValueError(f"{path} has no --prefix {prefix}. Its keys begin with {list_a_few(first_names, ', ')}")
        checkpoint.state = chosen or checkpoint.state
        return checkpoint

    @classmethod
    def _find_model(cls, path: str, stored: Any, entries: Sequence[str]) -> "Checkpoint":
        """Returns the model under one of these entries of the file's contents, or else the contents themselves."""
        nested = []
        if isinstance(stored, dict):
            check_format(path, stored.get("roihead_format", 1))  # other people's files have no format number
            nested = [stored[key] for key in entries if key in stored]
        # A state dict comes first, since a whole model beside it may be there for its architecture alone.
        state_dicts = [value for value in nested if not unpickling.is_module(value)]
        whole_models = [value for value in nested if unpickling.is_module(value)]

        for candidate in [*state_dicts, *whole_models, stored]:
            state = _find_tensors(candidate)
            if state:
                modules = unpickling.module_attributes(candidate)
                modules = {prefix.replace(_COMPILED_PREFIX, ""): attributes for prefix, attributes in modules.items()}
                notes = {} if candidate is stored else stored
                if SETTINGS_KEY in notes:
                    modules = read_settings(notes[SETTINGS_KEY], path)
                return cls(path, state, notes, modules)

        content = nested[0] if nested else stored
        if isinstance(content, unpickling.Inert):
            raise ValueError(f"{path} holds a pickled {content.name}, with no tensors. Save the model's state_dict()")
        message = f"{path} has no state dict: bare, under `model` or under `state_dict`."
        if isinstance(stored, dict) and stored:
            message += f" Its keys are {list_a_few(map(str, stored))}. Name the model's with --prefix"
        raise ValueError(message)

    def strip_prefix(self, model_keys: Collection[str]) -> None:
        """Removes what DDP or Lightning put in front of the keys. `model_keys` are some or all of the model's."""
        prefix = self._find_prefix({key.removesuffix("_orig") for key in model_keys})  # pruning adds that suffix
        outside = [key for key in self.state if not key.startswith(prefix)]
        if outside:
            warnings.warn(
                f"{self.path} has tensors outside {prefix!r}, which go unused: {list_a_few(outside)}", stacklevel=2
            )
        self.state = _within_prefix(self.state, prefix)
        self.modules = _within_prefix(self.modules, prefix)
        self.prefix = None

    def _find_prefix(self, model_keys: set[str]) -> str:
        """Returns the prefix under which the checkpoint has most of `model_keys`."""
        counts: Counter[str] = Counter()
        for key in self.state:
            # Try the prefix before each name in the key: "", "a." and "a.b." for "a.b.c".
            name_starts = [0] + [dot.end() for dot in re.finditer(r"\.", key)]
            counts.update(key[:start] for start in name_starts if key[start:].removesuffix("_orig") in model_keys)
        if not counts:
            return ""
        max_count = max(counts.values())
        best = [prefix for prefix, count in counts.items() if count == max_count]
        if self.prefix in best:
            return self.prefix
        if not all(self._are_same_model(best[0], other) for other in best[1:]):
            choices = " or ".join(
                f"--prefix {prefix.removesuffix('.') or repr('')}" for prefix in best[:_MAX_LISTED_NAMES]
            )
            raise ValueError(
                f"{self.path} holds a model under each of {list_a_few(map(repr, best))}. Choose one with {choices}"
            )
        return best[0]

    def _are_same_model(self, first_prefix: str, second_prefix: str) -> bool:
        """Returns whether the tensors that both prefixes have are equal, as when a wrapper holds one model twice."""
        first = _within_prefix(self.state, first_prefix)
        second = _within_prefix(self.state, second_prefix)
        return all(torch.equal(first[key], second[key]) for key in first.keys() & second.keys())

    def fold_pruning_masks(self, model_keys: Collection[str]) -> None:
        """Applies the masks of `torch.nn.utils.prune` to their weights, except where the model has the masks too."""
        for key in [key for key in self.state if key.endswith("_orig")]:
            weight_key = key.removesuffix("_orig")
            if f"{weight_key}_mask" in self.state and key not in model_keys:
                self.state[weight_key] = self.state.pop(key) * self.state.pop(f"{weight_key}_mask")

    def drop_implied(self, implied: Mapping[str, Tensor]) -> None:
        """Removes the tensors that only repeat a config's values, and warns of any that disagree with it.

        `implied` has the config's value for each key that a checkpoint may repeat. The config wins, as in detectron2.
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
                f"{self.path} disagrees with the config, which wins, on {list_a_few(disagreeing)}", stacklevel=2
            )

    def drop_unused(self, model_keys: Collection[str]) -> None:
        """Removes the tensors that the model lacks, with a warning."""
        # A BatchNorm's num_batches_tracked is only a counter, so dropping it needs no warning.
        unused = [key for key in self.state if key not in model_keys and "num_batches" not in key]
        if unused:
            warnings.warn(f"{len(unused)} tensors of {self.path} go unused: {list_a_few(unused)}", stacklevel=2)
        self.state = {key: tensor for key, tensor in self.state.items() if key in model_keys}

    def load_into(self, model: nn.Module, name: str, stored_keys: Mapping[str, str] | None = None) -> None:
        """Loads the tensors into `model`, or raises an error that lists those that do not fit.

        Args:
            name: the model's name, for messages.
            stored_keys: the checkpoint's key for each key of the model, if the checkpoint names its tensors otherwise.
        """
        stored_keys = stored_keys or {}
        expected = model.state_dict()
        state = self._state_with_model_keys(stored_keys)
        if any(_QUANTISATION_KEY.search(key) for key in state.keys() - expected.keys()):
            raise ValueError(
                f"{self.path} is from a quantised or quantisation-aware model, and {name} has none of its quantisers. "
                "As MODEL, give a file.py:factory that prepares the model as training did"
            )
        wrong_shape = [key for key in state if key in expected and state[key].shape != expected[key].shape]
        wrong_shape = [key for key in wrong_shape if not _QUANTISATION_KEY.search(key)]  # those resize as they load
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
            f"  {len(tensors)} {problem}: {list_a_few(tensors)}" for problem, tensors in problems.items() if tensors
        ]
        if lines:
            raise ValueError(
                "\n".join([f"{self.path} does not fit {name}. Name the model that it was saved from", *lines])
            )

    def _state_with_model_keys(self, stored_keys: Mapping[str, str]) -> dict[str, Tensor]:
        """Returns the state under the model's keys. One stored tensor may serve a layer that the model holds twice."""
        renamed_keys = set(stored_keys.values())
        state = {key: tensor for key, tensor in self.state.items() if key not in renamed_keys}
        for model_key, stored_key in stored_keys.items():
            if stored_key in self.state:
                state[model_key] = self.state[stored_key]
        return state


def _find_tensors(stored: Any) -> dict[str, Tensor]:
    """Returns the tensors of a state dict or a pickled model. For anything else it returns an empty dict."""
    if unpickling.is_module(stored):
        stored = unpickling.state_dict_of(stored)
    if not isinstance(stored, dict):
        return {}
    return {str(key).replace(_COMPILED_PREFIX, ""): value for key, value in stored.items() if isinstance(value, Tensor)}


def _within_prefix(items: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in items.items() if key.startswith(prefix)}


def _load(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return read_weights(path)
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


def list_a_few(names: Iterable[str], separator: str = "; ") -> str:
    names = list(names)
    if len(names) > _MAX_LISTED_NAMES:
        names = [*names[:_MAX_LISTED_NAMES], "..."]
    return separator.join(names)
