"""Reads pickles without running their code.

Checkpoints hold more than tensors: argument namespaces, configs, loggers, NumPy arrays. torch's `weights_only` refuses
such a file whole. Here nothing that a pickle names is imported or called. Each name becomes an `Inert` that only
records what it is given, except for the few that make tensors.
"""

import pickle
from collections import OrderedDict
from typing import IO, Any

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
