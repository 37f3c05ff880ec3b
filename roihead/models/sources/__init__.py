"""Where a model comes from. `model_source` is the one place that reads a MODEL argument."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..._files import PathLike
from ..._hub import is_hub_address
from ...converters import convert
from ...detector import Detector, head_of
from ...detector.designs import DESIGNS
from ...head import RoIHead
from ...structures.label_names import background_label, names_by_label
from ..adapting import adapt_to_dataset
from ..checkpoints import CHECKPOINT_SUFFIXES, Checkpoint
from ..saved.trial import TRIAL_KEY, check_trial
from ..spec import ModelSpec
from .base import BuiltModel, ModelSource, built_with_names
from .config import CONFIG_SUFFIXES, CheckpointSource, ConfigSource, StoredConfigSource
from .designed import DesignedSource
from .factory import FactorySource
from .timm import TIMM_PREFIX, TimmSource
from .torchvision import TorchvisionSource

__all__ = ["BuiltModel", "ModelSource", "load_model", "model_source"]


def model_source(
    name: str,
    ignore: Sequence[str] = (),
    detectron2: PathLike | None = None,
    *,
    prefix: str | None = None,
    bn_eps: float | None = None,
) -> ModelSource:
    """Returns the source that a MODEL argument names, without reading any file. `load_model` explains the arguments."""
    suffix = Path(name).suffix.lower()
    source: ModelSource
    if suffix in CHECKPOINT_SUFFIXES or is_hub_address(name):  # from the Hub comes no config and no factory
        source = CheckpointSource(name, ignore, detectron2)
    elif suffix in CONFIG_SUFFIXES:
        source = ConfigSource(name, ignore, detectron2)
    elif ignore or detectron2:
        raise ValueError(f"--ignore and --detectron2 are for a config, and {name} is not a config")
    elif name in DESIGNS:
        source = DesignedSource(name)
    elif name.startswith(TIMM_PREFIX):
        source = TimmSource(name)
    elif ":" in name:
        source = FactorySource(name)
    else:
        source = TorchvisionSource(name, bn_eps)
    if bn_eps is not None and not isinstance(source, TorchvisionSource):
        raise ValueError(f"--bn-eps is for a torchvision name, and {name} has an eps of its own")
    if bn_eps is not None and not 0 <= bn_eps < 1:
        raise ValueError(f"--bn-eps must be at least 0 and less than 1, such as 1e-5, but is {bn_eps}")
    source.prefix = prefix
    return source


def load_model(
    source: PathLike,
    weights: PathLike | None = None,
    *,
    ignore: Sequence[str] = (),
    detectron2: PathLike | None = None,
    prefix: str | None = None,
    bn_eps: float | None = None,
) -> Detector | RoIHead:
    """Returns the model of `roihead export SOURCE --weights WEIGHTS`, as a roihead model in eval mode.

    Its attribute `class_names` has the name of each label, with the background's, or is None if they are unknown.

    Args:
        source: a checkpoint of `roihead train` or `roihead.save`, a detectron2 config, an MMDetection config or a
            checkpoint that holds one, a torchvision name, `module:factory` or `file.py:factory`.
            A Python config is code, and is run. A checkpoint may be hf://owner/name, here and as `weights`.
        weights: a checkpoint. For a torchvision name, also the name of its published weights. Random weights
            are refused, unless this is "none".
        ignore: dotted keys of the config to pass over, because you know that they cannot change a detection.
        detectron2: a checkout of detectron2, for a Python config that reads files from detectron2's model zoo.
        prefix: picks one of several models in the checkpoint: how its keys begin, or the entry that holds it.
        bn_eps: for a torchvision name, the eps that the backbone's BatchNorm had in training.
    """
    keys = [ignore] if isinstance(ignore, str) else ignore
    weights = None if weights is None else os.fspath(weights)
    built = model_source(os.fspath(source), keys, detectron2, prefix=prefix, bn_eps=bn_eps).build(weights)
    model = built.model if isinstance(built.model, Detector | RoIHead) else convert(built.model)
    vars(model)["class_names"] = _names_for(head_of(model), built.class_names)
    return model.eval()


def _names_for(head: RoIHead, stored_names: list[str] | None) -> list[str] | None:
    """Returns the name of each label, or None if the checkpoint has no names that fit, as other people's may not."""
    background = background_label(head.num_classes, head.background_last)
    try:
        return names_by_label(stored_names or (), head.num_classes, background)
    except (TypeError, ValueError):
        return None


def restore_run(source: ModelSource, spec: ModelSpec, checkpoint: Checkpoint) -> BuiltModel:
    """Builds the model of a run's checkpoint, and loads its weights.

    The architecture comes from the source that `spec` records. The caller's `source` is used only if it is a factory.
    """
    if not source.is_code:  # a checkpoint must not choose code to run, so a factory is used only if the caller names it
        source = model_source(spec.source) if spec.config is None else StoredConfigSource(spec.source, spec.config)
        if source.is_code:
            raise ValueError(
                f"{checkpoint.path} is from the factory {spec.source}, and a checkpoint runs no code. Give the factory "
                f"as MODEL, and --weights {checkpoint.path}"
            )
    if TRIAL_KEY in checkpoint.notes:
        return _restore_saved(source, spec, checkpoint)
    model = adapt_to_dataset(source.architecture(spec, checkpoint), spec)
    checkpoint.load_into(model, spec.source)
    class_names = spec.names_by_label(model.roi_heads.background_last)
    return BuiltModel(model, class_names, checkpoint.notes.get("keypoint_names"))


def _restore_saved(source: ModelSource, spec: ModelSpec, checkpoint: Checkpoint) -> BuiltModel:
    """Builds the model that `roihead.save` wrote. Its description is complete, so it is not adapted."""
    model = source.architecture(spec, checkpoint)
    checkpoint.load_into(model, spec.source)
    if isinstance(model, Detector):
        model.trained_on = spec.trained_on
    check_trial(model, checkpoint.notes[TRIAL_KEY], checkpoint.path)
    return built_with_names(model, checkpoint)
