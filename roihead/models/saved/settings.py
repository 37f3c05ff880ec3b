"""The settings of a saved model's modules, which a factory's model takes as it would those of a pickled model."""

from typing import Any

from torch import Tensor, nn

from ..unpickling import CLASS_KEY, inert_object
from .known_parts import dotted_name
from .modules import Encoder, decode

SETTINGS_KEY = "roihead_settings"
_BOOKKEEPING = vars(nn.Module()).keys()


def record_settings(model: nn.Module) -> dict[str, Any]:
    """Returns each module's class, parts and plain attributes as data for JSON, by the prefix of its keys."""
    records = {}
    for path, module in model.named_modules(remove_duplicate=False):
        # These are objects such as torchvision's box coder.
        objects = {
            name: {"class": dotted_name(type(value)), "settings": _plain_attributes(value)}
            for name, value in vars(module).items()
            if name not in _BOOKKEEPING and type(value).__module__.startswith("torchvision.") and not callable(value)
        }
        records[f"{path}." if path else ""] = {
            "class": dotted_name(type(module)),
            "parts": [name for name, child in module._modules.items() if child is not None],
            "hooks": len(module._forward_hooks) + len(module._forward_pre_hooks),
            "settings": _plain_attributes(module),
            "objects": objects,
        }
    return records


def read_settings(records: Any, source: str) -> dict[str, dict[str, Any]]:
    """Returns what `record_settings` stored, in the form of `Checkpoint.modules`."""
    modules = {}
    try:
        for prefix, record in records.items():
            attributes = decode(record["settings"], source)
            for name, stored in record["objects"].items():
                attributes[name] = inert_object(stored["class"], decode(stored["settings"], source))
            attributes[CLASS_KEY] = record["class"]
            attributes["_modules"] = dict.fromkeys(record["parts"], True)
            attributes["_forward_hooks"] = {0: True} if record["hooks"] else {}
            modules[prefix] = attributes
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"the settings in {source} are damaged") from error
    return modules


def _plain_attributes(owner: object) -> Any:
    attributes = {name: value for name, value in vars(owner).items() if name not in _BOOKKEEPING and _is_plain(value)}
    return Encoder().encode(attributes, "")


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return _is_plain(list(value.items()))
    if type(value) in (list, tuple):
        return all(_is_plain(item) for item in value)
    return value is None or type(value) in (bool, int, float, str, Tensor)
