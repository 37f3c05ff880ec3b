"""Reads pickles without running their code.

Checkpoints hold more than tensors: argument namespaces, configs, loggers, NumPy arrays. torch's `weights_only` refuses
such a file whole. Here nothing that a pickle names is imported or called. Each name becomes an `Inert` that only
records what it is given, except for the few that make tensors.
"""

import pickle
from collections import OrderedDict
from typing import IO, Any

import numpy as np
import torch

_ALLOWED = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
}


class Inert(dict[Any, Any]):
    """Stands for an object or a call. It is a dict, since the object may have been one."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(*arguments)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def extend(self, items: Any) -> None:
        """The object was a list."""


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        return _ALLOWED.get(path) or type("Inert", (Inert,), {"name": path})


def load(file: IO[bytes], **options: Any) -> Any:
    """With `Unpickler`, this makes the module a `pickle_module` for `torch.load`."""
    return Unpickler(file, **options).load()


def with_tensors(value: Any) -> Any:
    """Makes a tensor of each NumPy array of numbers in nested dicts, from what its `Inert` recorded."""
    if not isinstance(value, Inert):
        return {key: with_tensors(item) for key, item in value.items()} if isinstance(value, dict) else value
    if value.name.endswith(".multiarray._reconstruct"):
        _, shape, dtype, is_fortran, data = value.state
    elif value.name.endswith(".numeric._frombuffer"):  # protocol 5
        data, dtype, shape, order = value.arguments[:4]
        is_fortran = order == "F"
    else:
        return value
    data = data.arguments[0] if isinstance(data, Inert) else data  # up to protocol 2, bytes are a call on text
    array = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype.state[1] + dtype.arguments[0])
    return torch.from_numpy(array.reshape(shape, order="F" if is_fortran else "C").astype(array.dtype.name))
