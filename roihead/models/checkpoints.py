"""Checkpoints as people save them."""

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
from ..upgrades import FORMAT_VERSION, UnsupportedFormatError
from . import unpickling

CHECKPOINTS = (".pth", ".pt", ".ckpt", ".pkl", ".safetensors")
_HOLDERS = ("model", "state_dict", "model_state_dict")
_MAX_NAMED = 4
_NO_SETTINGS = ("training", "scales", "map_levels", "cell_anchors")  # which a call changes


@dataclass
class Checkpoint:
    path: str
    state: dict[str, Tensor]
    notes: dict[str, Any]  # whatever is stored beside the state dict
    # A whole model's attributes, by the prefix of their keys.
    modules: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: str) -> "Checkpoint":
        """Takes a state dict or a whole model, bare or under one of `_HOLDERS`. It runs no pickled code."""
        stored = _load(require_file(path))
        if isinstance(stored, dict) and (version := stored.get("roihead_format", 1)) not in range(
            1, FORMAT_VERSION + 1
        ):
            raise UnsupportedFormatError(path, version)
        nested = [stored[key] for key in _HOLDERS if isinstance(stored, dict) and key in stored]
        # A state dict comes first, since a whole model beside it may be there for its architecture alone.
        for candidate in (*sorted(nested, key=lambda held: any(unpickling.modules_of(held))), stored):
            modules = {key.replace("_orig_mod.", ""): own for key, own in unpickling.modules_of(candidate)}
            tensors = unpickling.state_dict_of(candidate) if modules else candidate
            items = tensors.items() if isinstance(tensors, dict) else ()
            # torch.compile puts this step into the path of each module that it wraps.
            state = {str(key).replace("_orig_mod.", ""): value for key, value in items if isinstance(value, Tensor)}
            if state:
                return cls(path, state, {} if candidate is stored else stored, modules)
        if isinstance(pickled := (*nested, stored)[0], unpickling.Inert):
            raise ValueError(f"{path} holds a pickled {pickled.name}, with no tensors. Save the model's state_dict()")
        keys = f" Its keys are {_some(map(str, stored))}" if isinstance(stored, dict) and stored else ""
        raise ValueError(f"{path} has no state dict: bare, under `model` or under `state_dict`.{keys}")

    def strip_prefix(self, known: Collection[str]) -> None:
        """Removes what DDP or Lightning put in front of the model's keys, some of which are `known`."""
        ends, dots = set(known), ((key, dot.end()) for key in self.state for dot in re.finditer(r"^|\.", key))
        votes = Counter(key[:start] for key, start in dots if key[start:] in ends)
        best = [prefix for prefix, count in votes.items() if count == max(votes.values())]
        if len(best) > 1:
            raise ValueError(
                f"{self.path} holds a model under each of {_some(map(repr, best))}. Save the one to export"
            )
        prefix = best[0] if best else ""
        if others := [key for key in self.state if not key.startswith(prefix)]:
            warnings.warn(f"{self.path} has tensors outside {prefix!r}, which go unused: {_some(others)}", stacklevel=2)
        self.state = {key.removeprefix(prefix): value for key, value in self.state.items() if key.startswith(prefix)}
        self.modules = {key.removeprefix(prefix): own for key, own in self.modules.items() if key.startswith(prefix)}

    def drop_implied(self, implied: Mapping[str, Tensor]) -> None:
        """Takes out the tensors that only repeat a config's values, and reports any that disagree."""
        stored = {key: self.state.pop(key).flatten().float() for key in implied if key in self.state}
        unlike = [
            key
            for key, value in stored.items()
            if value.numel() != implied[key].numel() or not torch.allclose(value, implied[key].flatten(), atol=1e-3)
        ]
        if unlike:
            warnings.warn(f"{self.path} disagrees with the config, which wins, on {_some(unlike)}", stacklevel=2)

    def drop_others(self, known: Collection[str]) -> None:
        if others := [key for key in self.state if key not in known and "num_batches" not in key]:
            warnings.warn(f"{len(others)} tensors of {self.path} go unused: {_some(others)}", stacklevel=2)
        self.state = {key: value for key, value in self.state.items() if key in known}

    def load_into(self, model: nn.Module, name: str, stored_keys: Mapping[str, str] | None = None) -> None:
        """Every tensor must fit. A plain dict has no version, so torchvision's layers also take their older keys.

        `stored_keys` gives the checkpoint's key for each of the model's, where they differ.
        """
        stored_keys, wanted = stored_keys or {}, model.state_dict()
        renamed = set(stored_keys.values())  # of which one may serve a layer that the model holds twice
        state = {key: value for key, value in self.state.items() if key not in renamed}
        state |= {own: self.state[stored] for own, stored in stored_keys.items() if stored in self.state}
        misfits = [key for key, value in state.items() if key in wanted and value.shape != wanted[key].shape]
        fitting = {key: value for key, value in state.items() if key not in misfits}
        try:
            missing, unexpected = model.load_state_dict(fitting, strict=False)
        except RuntimeError as error:  # a misfit under an older key
            raise ValueError(f"{self.path} does not fit {name}. {str(error)[:1000]}") from error
        problems = {
            "of another shape": [
                f"{stored_keys.get(key, key)} is {list(state[key].shape)}, not {list(wanted[key].shape)}"
                for key in misfits
            ],
            "missing": [f"{stored_keys.get(k, k)} {list(wanted[k].shape)}" for k in missing if k not in misfits],
            "not in the model": [f"{key} {list(state[key].shape)}" if key in state else key for key in unexpected],
        }
        if lines := [f"  {len(keys)} {kind}: {_some(keys)}" for kind, keys in problems.items() if keys]:
            raise ValueError(
                "\n".join([f"{self.path} does not fit {name}. Name the model that it was saved from", *lines])
            )
        self._compare_settings(model, name)

    def _compare_settings(self, model: nn.Module, name: str) -> None:
        """A whole model also tells its sizes, anchors and thresholds, which no tensor's shape gives away."""
        unlike = [
            line
            for path, module in model.named_modules()
            for line in _differences(self.modules.get(f"{path}.", {}), module, path)
        ]
        if unlike:
            warnings.warn(
                f"only the tensors of {self.path} are used, and its model differs from {name}: {_some(unlike)}. "
                "To keep those, give a file.py:factory that builds the model as training did",
                stacklevel=2,
            )


def _differences(stored: dict[str, Any], live: object, path: str) -> Iterator[str]:
    for key, value in vars(live).items():
        if key in stored and key not in _NO_SETTINGS and not key.startswith("_"):
            if isinstance(state := getattr(stored[key], "state", None), dict) and hasattr(value, "__dict__"):
                yield from _differences(state, value, f"{path}.{key}")  # such as a box coder
            elif (theirs := _plain(unpickling.with_tensors(stored[key]))) != (ours := _plain(value)):
                yield f"{path}.{key} is {theirs}, not {ours}"


def _plain(value: Any) -> Any:
    """Numbers, text and their lists and dicts. Any other objects count as equal."""
    value = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return round(value, 6)
    return value if isinstance(value, int | str | None) else "an object"


def _load(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if path.suffix.lower() == ".pkl" and not zipfile.is_zipfile(path):  # detectron2's model zoo
            with path.open("rb") as file:
                stored = unpickling.load(file, encoding="latin1")
            if not isinstance(stored, int):  # which starts torch's older format
                return unpickling.with_tensors(stored)
        if not _is_torchscript(path):
            return unpickling.load_torch_file(path)
    except Exception as error:  # a damaged file can raise nearly anything
        raise ValueError(
            f"{path} is damaged, cut short or not a checkpoint. Copy it, or torch.save it, again"
        ) from error
    raise ValueError(f"{path} is a TorchScript file, which is code. Save the model's state_dict()")


def _is_torchscript(path: Path) -> bool:
    """torch.load would hand such a file to torch.jit.load, which runs it."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return "; ".join(names[:_MAX_NAMED]) + "; ..." * (len(names) > _MAX_NAMED)
