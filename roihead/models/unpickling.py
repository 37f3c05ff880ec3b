"""Reads checkpoints without running their code.

Checkpoints hold more than tensors: argument namespaces, configs, loggers, NumPy arrays, whole modules. Each class or
function that a pickle names is replaced by an `Inert`, a placeholder that only records its arguments and state. torch's
`weights_only` loader does the reading where it can. Our own unpickler takes the rest: plain pickles, torch's older
format, later protocols, and subclasses of list and dict.
"""

import contextlib
import pickle
import re
import sys
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

CLASS_KEY = "class name"  # `module_attributes` adds this key, which no attribute can have
# The only names that our unpickler resolves to real code. They rebuild tensors and state dicts.
_ALLOWED = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
}


class Inert(dict[Any, Any]):
    """A placeholder for a pickled object or call. It is a dict, since pickle may set items on the object.

    Attributes:
        name: the dotted name of the class or function.
        arguments: what it was called with.
        state: what pickle would have set as the object's attributes.
    """

    name = ""
    dump_patches = False  # torch reads this from a module's class when it loads its older format
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(*arguments)

    def __hash__(self) -> int:  # type: ignore[override]
        # A dict is unhashable, but the object may have been a key or a member of a set.
        return id(self)

    def extend(self, items: Any) -> None:
        """Drops the items of an object that was a list."""


def _inert_class(name: str) -> type:
    """Returns a new subclass of `Inert` that stands for the class or function with this dotted name."""
    return type("Inert", (Inert,), {"name": name})


def inert_object(class_name: str, attributes: dict[str, Any]) -> Inert:
    """Returns what a pickled object of this class, with these attributes, is read as."""
    placeholder: Inert = _inert_class(class_name)()
    placeholder.state = attributes
    return placeholder


def load_torch_file(path: Path) -> Any:
    """Returns what `torch.save` wrote, with an `Inert` in place of each object that is not a tensor or plain data."""
    if zipfile.is_zipfile(path):
        # torch's safe loader refuses files with many kinds of error. Any such file goes on to our unpickler below.
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            with torch.serialization.safe_globals([(_inert_class(name), name) for name in names]):
                return torch.load(path, map_location="cpu", weights_only=True)
    with warnings.catch_warnings():
        # In its older format, torch compares the source of each module's class with the source of `Inert`.
        warnings.simplefilter("ignore", torch.serialization.SourceChangeWarning)
        # No pickled code runs despite `weights_only=False`, since torch uses this module's `Unpickler`.
        return torch.load(path, map_location="cpu", pickle_module=sys.modules[__name__], weights_only=False)


def is_module(value: Any) -> bool:
    """Returns whether the value stands for a torch module."""
    return _attributes_of(value) is not None


def _attributes_of(value: Any) -> dict[str, Any] | None:
    """Returns the attributes of the torch module that `value` stands for, or None if it stands for none."""
    if not isinstance(value, Inert):
        return None
    # torch.fx pickles a module's attributes as the first argument of a call, and torch.compile pickles the
    # wrapped module there.
    first_argument = value.arguments[0] if value.arguments else None
    for candidate in (value.state, first_argument):
        if isinstance(candidate, dict) and "_modules" in candidate:
            return candidate
    return _attributes_of(first_argument)


def module_attributes(module: Any, prefix: str = "") -> dict[str, dict[str, Any]]:
    """Returns the attributes of a pickled module and of each module within it, by the prefix of their keys."""
    attributes = _attributes_of(module)
    if attributes is None:
        return {}
    by_prefix = {prefix: attributes | {CLASS_KEY: _class_name(module)}}
    for name, child in attributes["_modules"].items():
        by_prefix |= module_attributes(child, f"{prefix}{name}.")
    return by_prefix


def _class_name(module: Inert) -> str:
    """Returns the dotted name of a pickled module's class. For a compiled module it is that of the module within."""
    if module.state is None and module.arguments and is_module(module.arguments[0]):
        return _class_name(module.arguments[0])
    return module.name


def state_dict_of(module: Any) -> dict[str, Any]:
    """Returns what `state_dict()` would have returned for a pickled module."""
    state: dict[str, Any] = {}
    for prefix, attributes in module_attributes(module).items():
        non_persistent = attributes.get("_non_persistent_buffers_set", ())
        if isinstance(non_persistent, Inert):  # older protocols pickle a set as a call on a list
            non_persistent = non_persistent.arguments[0]
        for name, tensor in (attributes["_parameters"] | attributes["_buffers"]).items():
            if name not in non_persistent:
                state[prefix + name] = tensor
    return state


class Unpickler(pickle.Unpickler):
    """An unpickler that imports nothing. Each name outside `_ALLOWED` becomes an `Inert`."""

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        return _ALLOWED.get(path) or _inert_class(path)


def load(file: IO[bytes], **options: Any) -> Any:
    """Unpickles a file. This function and `Unpickler` make this module a `pickle_module` for `torch.load`."""
    return Unpickler(file, **options).load()


def arrays_to_tensors(value: Any) -> Any:
    """Returns nested data with a tensor in place of each pickled NumPy array, and a number for each NumPy number."""
    if isinstance(value, Inert):
        return _array_to_tensor(value)
    if isinstance(value, dict):
        return {key: arrays_to_tensors(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(arrays_to_tensors(item) for item in value)
    return value


def _array_to_tensor(value: Inert) -> Any:
    """Returns the tensor of a pickled NumPy array, or `value` itself if it is no array."""
    if value.name.endswith(".multiarray._reconstruct"):
        _version, shape, dtype, is_fortran, data = value.state
    elif value.name.endswith(".numeric._frombuffer"):  # protocol 5
        data, dtype, shape, order = value.arguments[:4]
        is_fortran = order == "F"
    elif value.name.endswith(".multiarray.scalar"):
        dtype, data = value.arguments
        shape, is_fortran = (), False
    else:
        return value
    if not re.fullmatch(r"[biuf]\d+", dtype.arguments[0]):  # such as an array of text
        return value
    if isinstance(data, Inert):  # up to protocol 2, bytes are pickled as a call on text
        data = data.arguments[0]
    if isinstance(data, str):
        data = data.encode("latin1")
    byte_order = dtype.state[1]  # such as "<"
    type_code = dtype.arguments[0]  # such as "f4"
    array = np.frombuffer(data, byte_order + type_code).reshape(shape, order="F" if is_fortran else "C")
    if value.name.endswith(".scalar"):
        return array.item()
    return torch.from_numpy(array.astype(array.dtype.name))  # a writable copy, in this machine's byte order
