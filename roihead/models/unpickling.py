"""Reads checkpoints without running their code.

They hold more than tensors: argument namespaces, configs, loggers, NumPy arrays, whole modules. Each such name becomes
an `Inert`, which only records what it is given. torch's `weights_only` loader does the reading where it can. Our own
unpickler takes the rest: plain pickles, torch's older format, later protocols, and subclasses of list and dict.
"""

import contextlib
import pickle
import sys
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

_ALLOWED = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
}


class Inert(dict[Any, Any]):
    """Stands for an object or a call. It is a dict, since the object may have been one."""

    name = ""
    dump_patches = False  # which torch reads of a module's class, in its older format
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


def _inert(name: str) -> type:
    return type("Inert", (Inert,), {"name": name})


def load_torch_file(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with contextlib.suppress(Exception), warnings.catch_warnings():  # it refuses in many ways
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            with torch.serialization.safe_globals([(_inert(name), name) for name in names]):
                return torch.load(path, map_location="cpu", weights_only=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.serialization.SourceChangeWarning)  # of a stand-in, in the older format
        return torch.load(path, map_location="cpu", pickle_module=sys.modules[__name__], weights_only=False)


def modules_of(module: Any, prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """If it stands for a torch module: the attributes of it and of each within, with the prefix of their keys."""
    if not isinstance(module, Inert):
        return
    first = next(iter(module.arguments), None)  # torch.fx pickles its attributes so, and torch.compile its module
    own = next((held for held in (module.state, first) if isinstance(held, dict) and "_modules" in held), None)
    if own is None:
        yield from modules_of(first, prefix)
        return
    yield prefix, own
    for name, child in own["_modules"].items():
        yield from modules_of(child, f"{prefix}{name}.")


def state_dict_of(module: Any) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for prefix, own in modules_of(module):
        passing = own.get("_non_persistent_buffers_set", ())
        passing = passing.arguments[0] if isinstance(passing, Inert) else passing
        state |= {
            prefix + name: value
            for name, value in (own["_parameters"] | own["_buffers"]).items()
            if name not in passing
        }
    return state


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        return _ALLOWED.get(path) or _inert(path)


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
