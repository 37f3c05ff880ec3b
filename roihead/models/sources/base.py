"""What every source of a model can do."""

import contextlib
import warnings
from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import nn

from ..checkpoints import Checkpoint
from ..spec import ModelSpec


class BuiltModel(NamedTuple):
    model: nn.Module  # the model as its source builds it, which may be a torchvision model
    class_names: list[str] | None  # the name of each label, or None if the names are unknown


class ModelSource(ABC):
    """A way to build a model: a torchvision name, a timm name, a config, a factory or a checkpoint.

    Attributes:
        name: the MODEL argument, as the user gave it.
        is_name: whether the source is a torchvision or timm name. Training chooses such a model's anchors and image
            size, whereas a config or a factory has chosen them already.
        is_code: whether the source is a factory, which is a function of the user's.
    """

    is_name = False
    is_code = False

    def __init__(self, name: str) -> None:
        self.name = name

    def build(self, weights: str | None = None) -> BuiltModel:
        """Builds the model, and loads a checkpoint into it. A run's checkpoint also says how to adapt the model."""
        # The import is here because `restore_run` needs every kind of source, and those import this module.
        from . import restore_run

        checkpoint = self.read_checkpoint(weights)
        spec = _spec_in(checkpoint)
        if checkpoint and spec:
            return restore_run(self, spec, checkpoint)
        return self.build_from(checkpoint)

    def build_for_training(self, weights: str | None, spec: ModelSpec) -> nn.Module:
        """Builds the model that a run starts from, before it is adapted to `spec`."""
        return self.build(weights).model

    def earlier_spec(self, weights: str | None) -> ModelSpec | None:
        """Returns the spec of the run that these weights are from, if they are from one."""
        return _spec_in(self.read_checkpoint(weights))

    def read_checkpoint(self, weights: str | None) -> Checkpoint | None:
        return None if weights is None else Checkpoint.read(weights)

    def config_json(self) -> str | None:
        """Returns the config for a run's checkpoint to store, if this source has one."""
        return None

    def extend_import_path(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the model's code can import what it needs. Use the model within it."""
        return contextlib.nullcontext()

    @abstractmethod
    def build_from(self, checkpoint: Checkpoint | None) -> BuiltModel:
        """Builds the model, and loads the checkpoint if there is one. `build` never passes a run's checkpoint here."""

    @abstractmethod
    def architecture(self, spec: ModelSpec, checkpoint: Checkpoint) -> nn.Module:
        """Builds the model that a run began with, without weights and before it was adapted."""


def warn_of_random_weights(advice: str) -> None:
    # `stacklevel=5` skips the source's own methods, and points at `load_model` or at the code that called it.
    warnings.warn(f"the weights are random. {advice}", stacklevel=5)


def _spec_in(checkpoint: Checkpoint | None) -> ModelSpec | None:
    return None if checkpoint is None else ModelSpec.stored_in(checkpoint.notes, checkpoint.path)
