"""What every source of a model can do."""

import contextlib
import warnings
from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import nn

from ..checkpoints import Checkpoint, list_a_few
from ..pickled import follow_pickled_model, other_settings
from ..saved.trial import TRIAL_KEY
from ..spec import ModelSpec

RANDOM_WEIGHTS = "none"  # the value of `weights` that asks for random ones


class BuiltModel(NamedTuple):
    model: nn.Module  # the model as its source builds it, which may be a torchvision model
    class_names: list[str] | None  # the name of each label, or None if the names are unknown
    keypoint_names: list[str] | None = None


class ModelSource(ABC):
    """A way to build a model: a name (ours, torchvision's or timm's), a config, a factory or a checkpoint.

    Attributes:
        name: the MODEL argument, as the user gave it.
        prefix: picks one of several models in a checkpoint, as in `Checkpoint.read`.
        is_name: whether the source is a name. Training chooses such a model's anchors and image size,
            whereas a config or a factory has chosen them already.
        is_code: whether the source is a factory, which is a function of the user's.
    """

    is_name = False
    is_code = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.prefix: str | None = None

    def build(self, weights: str | None = None) -> BuiltModel:
        """Builds the model that gives a checkpoint's detections. A run's checkpoint also says how to adapt the model.

        Random weights are refused, unless `weights` is `RANDOM_WEIGHTS`.
        """
        if weights == RANDOM_WEIGHTS:
            return self.build_from(None)
        checkpoint = self.read_checkpoint(weights)
        if checkpoint is None:
            return self.build_without_checkpoint()
        restored = self._restore_run(checkpoint)
        if restored:
            return restored
        built = self.build_from(checkpoint)
        return built._replace(model=self.follow_settings(built.model, checkpoint))

    def build_to_train(self, weights: str | None, spec: ModelSpec) -> BuiltModel:
        """Builds the model that a run starts from, before it is adapted to `spec`. None gives random weights.

        It has the source's settings whatever a pickled model has, since the run's checkpoint is restored from those.
        """
        checkpoint = self.read_checkpoint(weights)
        if checkpoint is None:
            return self.build_from(None)
        restored = self._restore_run(checkpoint)
        if restored:
            return restored
        built = self.build_from(checkpoint)
        differences = other_settings(built.model, checkpoint)
        if differences:
            warnings.warn(
                f"training starts from the tensors of {checkpoint.path}, with the settings of {self.name}. In that "
                f"file, {list_a_few(differences)}",
                stacklevel=2,
            )
        return built

    def build_without_checkpoint(self) -> BuiltModel:
        """Builds the model if the source has weights of its own, and otherwise raises."""
        raise random_weights_error(self.name, "--weights FILE")

    def follow_settings(self, model: nn.Module, checkpoint: Checkpoint) -> nn.Module:
        """Returns the model with the settings that its checkpoint holds beside the tensors."""
        return follow_pickled_model(model, checkpoint, self.name)

    def earlier_spec(self, weights: str | None) -> ModelSpec | None:
        """Returns the spec of the run that these weights are from, if they are from one."""
        checkpoint = self.read_checkpoint(weights)
        return None if checkpoint is None else self._stored_spec(checkpoint)

    def read_checkpoint(self, weights: str | None) -> Checkpoint | None:
        return None if weights is None else Checkpoint.read(weights, self.prefix)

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

    def _restore_run(self, checkpoint: Checkpoint) -> BuiltModel | None:
        """Returns the model of a run's checkpoint, or None for any other checkpoint."""
        # The import is here because `restore_run` needs every kind of source, and those import this module.
        from . import restore_run

        spec = self._stored_spec(checkpoint)
        return None if spec is None else restore_run(self, spec, checkpoint)

    def _stored_spec(self, checkpoint: Checkpoint) -> ModelSpec | None:
        # A factory builds the whole of a model that `roihead.save` wrote, so there is nothing to adapt.
        if self.is_code and TRIAL_KEY in checkpoint.notes:
            return None
        return ModelSpec.stored_in(checkpoint.notes, checkpoint.path)


def random_weights_error(name: str, advice: str) -> ValueError:
    return ValueError(f"{name} would have random weights. Give {advice}, or --weights none if you want random ones")


def built_with_names(model: nn.Module, checkpoint: Checkpoint) -> BuiltModel:
    """Returns the model with the names that its checkpoint stores beside the state dict."""
    return BuiltModel(model, checkpoint.notes.get("class_names"), checkpoint.notes.get("keypoint_names"))
