"""Weights alone, as a safetensors file whose header holds what a checkpoint has beside its state dict."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

_NOTES_KEY = "roihead"
_UNSHARED_NOTES = ("settings",)  # a run's settings serve only to resume it, and name the folder of its data


def write_weights(path: Path, state: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
    """Writes a state dict, with the notes that describe its model as JSON."""
    # safetensors takes neither strided tensors nor two keys for one tensor, so each gets its own copy.
    tensors = {key: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True) for key, tensor in state.items()}
    shared_notes = {key: value for key, value in notes.items() if key not in _UNSHARED_NOTES}
    header = {"format": "pt", _NOTES_KEY: json.dumps(shared_notes)}
    path.write_bytes(safetensors.torch.save(tensors, header))  # so that a full disk is an OSError


def read_weights(path: Path) -> dict[str, Any]:
    """Returns the contents in the form of a checkpoint, or the bare state dict if the header has no notes of ours."""
    with safetensors.safe_open(path, "pt") as file:
        header = file.metadata() or {}
    state: dict[str, Any] = safetensors.torch.load_file(path)
    if _NOTES_KEY not in header:
        return state
    return {**json.loads(header[_NOTES_KEY]), "model": state}
