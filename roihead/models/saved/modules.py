"""Writes a model's modules as plain data, and rebuilds them. This is a stored format.

Numbers, text and lists stand for themselves. Any other value is a dict whose `type` says what it is. An object is the
name of its class and its attributes, and is rebuilt without its constructor. Objects and tensors have an `id`, by which
a second use refers to them. A tensor of the state dict has only its shape here, and is rebuilt as zeros.
"""

import base64
import enum
import functools
import re
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from .known_parts import callable_name, class_name, known_callable, known_class

MODULES_KEY = "roihead_modules"  # marks a stored config as a description of modules, and holds its version
_VERSION = 1
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_NAMED_MEMBERS = ("_parameters", "_buffers", "_modules")
# What every module has for torch's own use. It is not stored, so a file can set no hook.
_BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl", "__overloads__"} - {
    "training",
    "_non_persistent_buffers_set",
    *_NAMED_MEMBERS,
}
# torch's exporters write these names into Python code, so they must be harmless there.
_PLAIN_NAME = re.compile(r"(?!__)[\w-]+")


class UndescribableError(ValueError):
    """Raised for a part of a model that is code of its user's."""


def describe_modules(model: nn.Module) -> dict[str, Any]:
    """Returns all of a model but the values of its state dict, as data for JSON."""
    state_ids = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    return {MODULES_KEY: _VERSION, "model": Encoder(state_ids).encode(model, "model")}


def rebuild_modules(description: Mapping[str, Any], source: str) -> nn.Module:
    """Returns the model of `describe_modules`, with zeros for weights. `source` names the file, for messages."""
    if description[MODULES_KEY] != _VERSION:
        raise ValueError(f"a later roihead saved the model in {source}. Upgrade roihead")
    model = decode(description.get("model"), source)
    if not isinstance(model, nn.Module):
        raise ValueError(f"{source} is damaged: it describes no model")
    return model


def decode(data: Any, source: str) -> Any:
    """Returns the value that an `Encoder` turned into this data."""
    try:
        return _Decoder().decode(data)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"cannot rebuild the model in {source}: {error}") from error


class Encoder:
    """Turns values into data for JSON. `state_ids` are the ids of the tensors whose values are stored elsewhere."""

    def __init__(self, state_ids: Collection[int] = ()) -> None:
        self._state_ids = state_ids
        self._ids: dict[int, int] = {}

    def encode(self, value: Any, path: str) -> Any:
        """Returns the value's data, or raises an `UndescribableError` that names it by `path`."""
        kind = type(value)
        if isinstance(value, np.generic):
            return self.encode(value.item(), path)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is list:
            return [self.encode(item, path) for item in value]
        if kind in _SEQUENCES.values():
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            return {"type": kind.__name__, "items": [self.encode(item, path) for item in items]}
        if kind in _MAPPINGS.values():
            pairs = [[self.encode(key, path), self.encode(item, f"{path}.{key}")] for key, item in value.items()]
            return {"type": kind.__name__, "items": pairs}
        if kind is torch.dtype:
            return {"type": "dtype", "name": str(value)}
        if kind is torch.device:  # a model is rebuilt on the CPU
            return {"type": "device"}
        if kind is functools.partial:
            return {"type": "partial", "call": self.encode([value.func, value.args, value.keywords], path)}
        if id(value) in self._ids:
            return {"type": "same", "id": self._ids[id(value)]}
        if kind in (Tensor, nn.Parameter):
            return self._encode_tensor(value)
        if callable(value) and not isinstance(value, nn.Module) and (name := callable_name(value)):
            return {"type": "callable", "name": name}
        return self._encode_object(value, path)

    def _new_id(self, value: object) -> int:
        return self._ids.setdefault(id(value), len(self._ids))

    def _encode_tensor(self, tensor: Tensor) -> dict[str, Any]:
        data: dict[str, Any] = {"type": "tensor", "id": self._new_id(tensor)}
        if isinstance(tensor, nn.Parameter):
            data["requires_grad"] = tensor.requires_grad
        if id(tensor) in self._state_ids:
            return data | {"shape": list(tensor.shape), "dtype": str(tensor.dtype)}
        values = safetensors.torch.save({"values": tensor.detach().cpu().contiguous()})
        return data | {"values": base64.b64encode(values).decode()}

    def _encode_object(self, value: Any, path: str) -> dict[str, Any]:
        name = class_name(type(value))
        if name is None:
            what = getattr(value, "__name__", f"a {type(value).__name__}")
            raise UndescribableError(f"{path} is {what}, which is no layer of torch, torchvision, timm or roihead")
        if isinstance(value, enum.Enum):
            return {"type": "enum", "class": name, "name": value.name}
        data: dict[str, Any] = {"type": "object", "id": self._new_id(value), "class": name, "attributes": {}}
        for attribute, item in vars(value).items():
            if attribute in _BOOKKEEPING:
                if item and attribute.endswith("_hooks"):
                    raise UndescribableError(f"{path} has a hook")
                continue
            if problem := _attribute_problem(type(value), attribute, item):
                raise UndescribableError(f"{path} {problem}")
            item_path = path if attribute in _NAMED_MEMBERS else f"{path}.{attribute}"
            data["attributes"][attribute] = self.encode(item, item_path)
        return data


class _Decoder:
    def __init__(self) -> None:
        self._by_id: dict[int, Any] = {}

    def decode(self, data: Any) -> Any:
        if isinstance(data, list):
            return [self.decode(item) for item in data]
        if not isinstance(data, dict):
            return data
        match data["type"]:
            case kind if kind in _SEQUENCES:
                return _SEQUENCES[kind](self.decode(data["items"]))
            case kind if kind in _MAPPINGS:
                return _MAPPINGS[kind](self.decode(data["items"]))
            case "dtype":
                return _DTYPES[data["name"]]
            case "device":
                return torch.device("cpu")
            case "partial":
                function, arguments, keywords = self.decode(data["call"])
                return functools.partial(function, *arguments, **keywords)
            case "same":
                return self._by_id[data["id"]]
            case "tensor":
                return self._decode_tensor(data)
            case "callable":
                return _require_known(known_callable(data["name"]), data["name"])
            case "enum":
                return _require_known(known_class(data["class"]), data["class"]).__members__[data["name"]]
            case "object":
                return self._decode_object(data)
        raise ValueError(f"it has a value of the unknown type {data['type']}")

    def _decode_tensor(self, data: dict[str, Any]) -> Tensor:
        if "values" in data:
            try:
                tensor = safetensors.torch.load(base64.b64decode(data["values"]))["values"]
            except safetensors.SafetensorError as error:
                raise ValueError("a tensor is damaged") from error
        else:
            tensor = torch.zeros(data["shape"], dtype=_DTYPES[data["dtype"]], device="cpu")
        if "requires_grad" in data:
            tensor = nn.Parameter(tensor, data["requires_grad"])
        self._by_id[data["id"]] = tensor
        return tensor

    def _decode_object(self, data: dict[str, Any]) -> Any:
        cls = _require_known(known_class(data["class"]), data["class"])
        instance = object.__new__(cls)
        self._by_id[data["id"]] = instance
        attributes = {name: self.decode(item) for name, item in data["attributes"].items()}
        for name, value in attributes.items():
            if problem := _attribute_problem(cls, name, value):
                raise ValueError(f"its {cls.__name__} {problem}")
        if isinstance(instance, nn.Module):
            nn.Module.__init__(instance)
            instance.__setstate__(attributes)  # here torch's layers add what their earlier releases lacked
        else:
            vars(instance).update(attributes)
        return instance


def _attribute_problem(cls: type, name: str, value: Any) -> str | None:
    """Returns why a file may not give an object this attribute, or None if it may."""
    if name in _BOOKKEEPING or callable(getattr(cls, name, None)):
        return f"has a replaced {name}"
    for member in [name, *value] if name in _NAMED_MEMBERS else [name]:
        if not _PLAIN_NAME.fullmatch(member):
            return f"has a part named {member!r}"
    return None


def _require_known(found: Any, name: str) -> Any:
    if found is None:
        raise ValueError(f"it names {name}, which is no layer of the installed torch, torchvision, timm or roihead")
    return found
