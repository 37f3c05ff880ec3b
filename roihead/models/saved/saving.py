"""Saves a model from a training loop of one's own, so that the commands take it."""

import dataclasses
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from ..._files import PathLike, atomic_write
from ..._hub import CHECKPOINT_SUFFIXES, is_hub_address
from ...converters import convert, library_of
from ...detector import Detector
from ...detector.rescaling import Rescaler
from ...head import RoIHead
from ...head.branches.attributes import attributes_of
from ...head.copying import copy_module, fold_weight_hooks
from ...structures.label_names import background_label, fitting_names, names_by_label
from ..checkpoints import UNDESCRIBED_KEY
from ..sources import model_source
from ..spec import SPEC_KEY, ModelSpec
from ..weights_file import write_weights
from .modules import UndescribableError, describe_modules
from .settings import SETTINGS_KEY, record_settings
from .trial import TRIAL_KEY, record_trial, run_trial
from .unscripting import check_unscripted, unscript

_CONVERTED_LIBRARIES = ("detectron2", "mmdet")


def save(
    model: nn.Module,
    path: PathLike,
    class_names: Sequence[str] | None = None,
    *,
    keypoint_names: Sequence[str] | None = None,
) -> None:
    """Writes a checkpoint that `roihead export`, `verify` and `train` take with nothing else.

    It holds the weights, and the model's layers and settings as data. It is read back and compared with the model
    before it replaces `path`. A model with code of your own cannot be described: its weights are written all the same,
    and a warning says how to use them. The model and the random number generators stay as they were.

    Args:
        model: a detector of torchvision or of roihead. It may be scripted, or wrapped by DDP, `torch.compile` or
            `AveragedModel`.
        path: a name that ends in .pth, or in .safetensors for that format.
        class_names: the classes' names in the order of their labels. The background's may be left out. By default those
            from `load_model`.
        keypoint_names: the keypoints' names, by which fine-tuning keeps their weights.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"save takes the model itself and then the path, but got a {type(model).__name__}")
    if is_hub_address(path):
        raise ValueError(f"save writes a local file, which you can then upload to {path}")
    if Path(path).suffix.lower() not in CHECKPOINT_SUFFIXES:
        raise ValueError(f"the commands know a checkpoint by its suffix, so {path} must end in .pth or .safetensors")
    model = _unwrap(model)
    with atomic_write(path) as draft, torch.random.fork_rng(devices=[]):
        notes: dict[str, Any] = {
            "roihead_format": 1,
            "class_names": _names_by_label(model, class_names),
            "keypoint_names": None if keypoint_names is None else [str(name) for name in keypoint_names],
        }
        try:
            model_copy = _plain_copy(model)
            if library_of(model) not in _CONVERTED_LIBRARIES:  # whose modules have other paths than the copy's
                notes[SETTINGS_KEY] = record_settings(model_copy)
            if isinstance(model, torch.jit.ScriptModule):
                check_unscripted(model_copy, model)
            _write_described(model_copy, draft, notes)
            return
        except OSError:
            raise
        except Exception as error:  # a user's modules can raise anything, and no error may cost the weights
            reason = str(error)
        _write(draft, model, notes | {UNDESCRIBED_KEY: reason})
    warnings.warn(
        f"{path} holds all the weights, but cannot describe the model: {reason}. To use this file, give a function "
        f"that builds the model: roihead export file.py:factory --weights {path}, and likewise --model for verify and "
        "train",
        stacklevel=2,
    )


def _unwrap(model: nn.Module) -> nn.Module:
    if isinstance(model, OptimizedModule):
        return _unwrap(model._orig_mod)
    if isinstance(model, DataParallel | DistributedDataParallel | AveragedModel):
        return _unwrap(model.module)
    return model


def _names_by_label(model: nn.Module, class_names: Sequence[str] | None) -> list[str] | None:
    """Returns the name of each label. For a head that does not tell its classes, it returns the names as they are."""
    head: Any = getattr(model, "roi_heads", model)
    logits = getattr(getattr(head, "box_predictor", None), "cls_score", None)
    num_classes = getattr(head, "num_classes", None) if hasattr(head, "background_last") else None
    if num_classes is None and library_of(model) not in _CONVERTED_LIBRARIES:
        num_classes = getattr(logits, "out_features", None)
    if class_names is None:
        return fitting_names(model, num_classes or 0)
    if num_classes is None:
        return [str(name) for name in class_names]
    background = background_label(num_classes, getattr(head, "background_last", False))
    return names_by_label(class_names, num_classes, background)


def _plain_copy(model: nn.Module) -> nn.Module:
    """Returns a copy on the CPU, without wrappers or pruning masks. Only torchvision's models stay unconverted."""
    if isinstance(model, torch.jit.ScriptModule):
        model = unscript(model)
    model_copy = convert(model) if library_of(model) in _CONVERTED_LIBRARIES else copy_module(model)
    for module in list(model_copy.modules()):
        for name, child in module._modules.items():
            if isinstance(child, OptimizedModule):
                module._modules[name] = _unwrap(child)
    if isinstance(model_copy, Detector):
        model_copy.rescaler = Rescaler()  # scripting fills it with functions
    fold_weight_hooks(model_copy)
    return model_copy.cpu().to(memory_format=torch.contiguous_format)


def _write_described(model: nn.Module, path: Path, notes: dict[str, Any]) -> None:
    """Writes the model with its description, and raises unless the file gives the same model."""
    if isinstance(model, RoIHead):
        raise UndescribableError("it is a bare head, and no whole detector")
    trained_on = getattr(model, "trained_on", None)
    description = _describe(model)
    detector = model if isinstance(model, Detector) else convert(model)
    head = detector.roi_heads
    background = background_label(head.num_classes, head.background_last)
    names = notes["class_names"] and names_by_label(notes["class_names"], head.num_classes, background)
    transform = detector.transform
    has_bands = bool(transform.bands or transform.value_range)
    # To a run that starts from this file, it is an earlier run.
    spec = ModelSpec(
        source=path.name,
        config=description,
        class_names=[name for label, name in enumerate(names or ()) if label != background],
        masks="masks" in head.output_names,
        keypoints=head.num_keypoints if head.keypoint_head is not None else 0,
        aspect_ratios=[],
        detections=0,
        size=None,
        anchor=None,
        mean=transform.image_mean if has_bands else None,
        std=transform.image_std if has_bands else None,
        oriented=head.oriented,
        trained_on=trained_on,
        skeleton=detector.skeleton,
        attributes=attributes_of(head) or None,
        keypoint_names=notes["keypoint_names"],
    )
    results = run_trial(model)
    _write(
        path,
        model,
        notes | {"class_names": names, SPEC_KEY: dataclasses.asdict(spec), TRIAL_KEY: record_trial(results)},
    )

    rebuilt = model_source(str(path)).build().model
    if _describe(rebuilt) != description:
        raise UndescribableError("rebuilt from the file, it has other settings")
    _require_equal(rebuilt.state_dict(), model.state_dict())
    _require_equal(run_trial(rebuilt), results)


def _describe(model: nn.Module) -> str:
    """Returns the description as JSON. It takes off the model what the notes hold: its names and its record."""
    if isinstance(model, Detector):
        model.trained_on = None
        model.class_names = None
    return json.dumps(describe_modules(model), separators=(",", ":"))


def _require_equal(rebuilt: dict[str, Tensor], original: dict[str, Tensor]) -> None:
    for name in rebuilt.keys() | original.keys():
        try:
            torch.testing.assert_close(rebuilt.get(name), original.get(name), rtol=0, atol=0, equal_nan=True)
        except (AssertionError, TypeError) as error:
            raise UndescribableError(f"rebuilt from the file, it has other {name}") from error


def _write(path: Path, model: nn.Module, notes: dict[str, Any]) -> None:
    state = {key: value.cpu() for key, value in model.state_dict().items() if isinstance(value, Tensor)}
    if path.suffix.lower() == ".safetensors":
        write_weights(path, state, notes)
    else:
        with path.open("wb") as file:
            torch.save({"model": state, **notes}, file)
