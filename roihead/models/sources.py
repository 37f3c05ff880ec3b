"""Builds the model that the command line names, and loads its weights."""

import contextlib
import importlib
import importlib.machinery
import json
import os
import sys
import types
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from .._files import PathLike, require_file
from ..converters import convert
from ..detector import Detector
from ..head import RoIHead
from .adapting import adapt_to_dataset
from .checkpoints import CHECKPOINTS, Checkpoint
from .spec import TIMM, ModelSpec, from_timm

# A builder's options that the length of a weight gives away.
_COUNTED = {
    "num_classes": "roi_heads.box_predictor.cls_score.bias",
    "num_keypoints": "roi_heads.keypoint_predictor.kps_score_lowres.bias",
}


def load_model(
    source: PathLike, weights: PathLike | None = None, *, ignore: Sequence[str] = (), detectron2: PathLike | None = None
) -> Detector | RoIHead:
    """The model of `roihead export SOURCE --weights WEIGHTS`, as one of ours and in eval mode.

    Args:
        source: a checkpoint of `roihead train`, a detectron2 config, an MMDetection config or a checkpoint that
            holds one, a torchvision name, `module:factory` or `file.py:factory`.
            A Python config is code, and is run.
        weights: a checkpoint. For a torchvision name, also the name of its published weights.
        ignore: keys of the config, with their dots, that you know cannot change a detection.
        detectron2: a checkout of it, for a Python config that reads its model zoo's files.
    """
    keys = [ignore] if isinstance(ignore, str) else ignore
    model = read_source(os.fspath(source), None if weights is None else os.fspath(weights), keys, detectron2)[0]
    return (model if isinstance(model, Detector | RoIHead) else convert(model)).eval()


def read_source(
    source: str, weights: str | None, ignore: Sequence[str] = (), detectron2: PathLike | None = None
) -> tuple[nn.Module, list[str] | None]:
    """Returns the model as its source builds it, and its class names where they are known."""
    if (ignore or detectron2) and not is_config(source):
        raise ValueError(f"--ignore and --detectron2 are for a config, and {source} is none")
    holder = Checkpoint.read(source) if Path(source).suffix.lower() in CHECKPOINTS else None
    if not is_config(source) and ":" not in source:
        models = _torchvision_models(source)
        published = models.get_model_weights(source)
        if weights in (*published.__members__, "DEFAULT"):
            return models.get_model(source, weights=weights), list(published[weights].meta["categories"])
    checkpoint = holder if weights is None else Checkpoint.read(weights)
    if checkpoint and (plan := ModelSpec.of(checkpoint)):
        return _from_plan(plan, source, checkpoint)
    if is_config(source):
        from .configs import from_config, read_config

        built = from_config(
            Path(source), read_config(Path(source), holder, ignore, detectron2), checkpoint, bool(ignore)
        )
        _warn_if_random(checkpoint, "Pass --weights FILE")
        return built
    if source.startswith(TIMM):
        raise ValueError(f"{source} is only a backbone. Train it with `roihead train`, and give that run's checkpoint")
    if ":" in source:
        model = _call_factory(source)
        if checkpoint:
            checkpoint.strip_prefix(model.state_dict())
    else:
        _warn_if_random(checkpoint, "Pass --weights FILE, or --weights DEFAULT for COCO's")
        model = _build_for(checkpoint, models, source)
    if checkpoint is None:
        return model, None
    checkpoint.load_into(model, source)
    return model, checkpoint.notes.get("class_names")


def is_config(source: str) -> bool:
    """Or a checkpoint, which may hold one."""
    return Path(source).suffix.lower() in (".yaml", ".yml", ".py", *CHECKPOINTS)


def _warn_if_random(checkpoint: Checkpoint | None, advice: str) -> None:
    if checkpoint is None:
        warnings.warn(f"the weights are random. {advice}", stacklevel=4)


def _from_plan(plan: ModelSpec, source: str, checkpoint: Checkpoint) -> tuple[Detector, list[str]]:
    """A factory is code, so only the caller may name one."""
    if ":" in source and not is_config(source) and not source.startswith(TIMM):
        built = _call_factory(source)
    elif plan.config is not None:
        from .configs import from_config

        built = from_config(Path(plan.source), json.loads(plan.config), None)[0]
    elif plan.source.startswith(TIMM):
        built = from_timm(plan, None)
    elif ":" not in plan.source:
        built = _build_for(checkpoint, _torchvision_models(plan.source), plan.source)
    else:
        raise ValueError(
            f"{checkpoint.path} is from the factory {plan.source}, and a checkpoint runs no code. Give the factory as "
            f"MODEL, and --weights {checkpoint.path}"
        )
    checkpoint.load_into(model := adapt_to_dataset(built, plan), plan.source)
    return model, plan.names_by_label(model)


def _build_for(checkpoint: Checkpoint | None, models: Any, name: str) -> nn.Module:
    counts = {}
    if checkpoint:
        checkpoint.strip_prefix(_COUNTED.values())
        counts = {option: checkpoint.state[key].numel() for option, key in _COUNTED.items() if key in checkpoint.state}
    model: nn.Module = models.get_model(name, weights=None, weights_backbone=None, **counts)
    if checkpoint and (eps := _frozen_norm_eps(checkpoint, name)) is not None:
        for path, layer in model.named_modules():
            if isinstance(layer, nn.BatchNorm2d) and f"{path}.num_batches_tracked" not in checkpoint.state:
                layer.eps = eps
    return model


def _frozen_norm_eps(checkpoint: Checkpoint, name: str) -> float | None:
    """torchvision sets eps to 0 with its first ResNet-50 detectors' COCO weights, and no state dict says so."""
    eps: float | None = checkpoint.modules.get("backbone.body.bn1.", {}).get(
        "eps", checkpoint.notes.get("frozen_norm_eps")
    )
    is_frozen = "backbone.body.bn1.running_var" in checkpoint.state and not any(
        "num_batches" in k for k in checkpoint.state
    )
    if eps is not None or not (is_frozen and name.endswith("resnet50_fpn")):
        return eps
    flags = getattr(checkpoint.notes.get("args"), "state", None)  # those of torchvision's reference training script
    if isinstance(flags, dict) and "weights" in flags:
        return 0.0 if flags["weights"] and "LEGACY" not in str(flags["weights"]) else None
    warnings.warn(
        f"taking BatchNorm's eps to be 1e-5. If training started from {name}'s COCO weights it was 0, and results "
        "will differ a little: to be exact, give a file.py:factory that builds the model as training did",
        stacklevel=4,
    )
    return None


def _torchvision_models(name: str) -> Any:
    try:
        from torchvision import models
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"the model name {name} needs torchvision. Install it with pip") from error
    known = [model for model in models.list_models(models.detection) if "rcnn" in model]
    if name not in known:
        raise ValueError(
            f"{name} is not a config, module:factory, file.py:factory, or torchvision's {', '.join(known)}"
        )
    return models


@contextlib.contextmanager
def neighbours_of(source: str) -> Iterator[None]:
    """Within this a factory's code may import its neighbours, as under `python file.py` or `python -m module`."""
    before, home = sys.path[:], source.rpartition(":")[0]
    if home and not source.startswith(TIMM):
        sys.path.insert(0, str(Path(home).parent.resolve() if home.endswith(".py") else Path.cwd()))
    try:
        yield
    finally:
        sys.path[:] = before


def _call_factory(source: str) -> nn.Module:
    home, name = source.rsplit(":", 1)
    with neighbours_of(source):
        if home.endswith(".py"):
            path = str(require_file(home))
            loader = importlib.machinery.SourceFileLoader(f"_roihead_source_{Path(home).stem}", path)
            module = sys.modules[loader.name] = types.ModuleType(loader.name)
            module.__file__ = home
            loader.exec_module(module)
        else:
            module = importlib.import_module(home)
        if not callable(vars(module).get(name)):
            raise ValueError(f"{home} has no function {name}")
        model = vars(module)[name]()
    if not isinstance(model, nn.Module):
        raise TypeError(f"{home}:{name} must return a model, but returned a {type(model).__name__}")
    return model
