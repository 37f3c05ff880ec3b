"""A config of detectron2 or MMDetection, or a checkpoint that describes its own model."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ..._files import PathLike
from ...converters.nesting import check_nesting, too_deep
from ..checkpoints import Checkpoint
from ..saved.modules import MODULES_KEY, rebuild_modules
from ..spec import ModelSpec
from .base import BuiltModel, ModelSource

CONFIG_SUFFIXES = (".yaml", ".yml", ".py")


class ConfigSource(ModelSource):
    """A config file. The readers are imported on first use, since they are slow to import."""

    def __init__(self, name: str, ignore: Sequence[str] = (), detectron2: PathLike | None = None) -> None:
        super().__init__(name)
        self.ignore = ignore
        self.detectron2 = detectron2

    def read_config(self) -> dict[str, Any]:
        from ..configs import read_config

        return read_config(Path(self.name), ignore=self.ignore, checkout=self.detectron2)

    def config_json(self) -> str:
        return json.dumps(self.read_config(), default=str)

    def build_without_checkpoint(self) -> BuiltModel:
        from ..configs import describe

        describe(Path(self.name), self.read_config())  # a fault in the config is reported first
        return super().build_without_checkpoint()

    def build_from(self, checkpoint: Checkpoint | None) -> BuiltModel:
        from ..configs import from_config

        model, class_names = from_config(
            Path(self.name), self.read_config(), checkpoint, allow_unused_tensors=bool(self.ignore)
        )
        return BuiltModel(model, class_names)

    def architecture(self, spec: ModelSpec, checkpoint: Checkpoint) -> nn.Module:
        """Always raises. A Python config is code, so a checkpoint that only names its config may not have it run."""
        raise ValueError(f"{checkpoint.path} does not describe its model: it holds no copy of {self.name}")


class CheckpointSource(ConfigSource):
    """A checkpoint that describes its model: one of a run or of `roihead.save`, or MMDetection's with its config.

    The checkpoint also supplies the weights, unless the user gives other weights.
    """

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint.read(self.name, self.prefix)

    def read_checkpoint(self, weights: str | None) -> Checkpoint:
        return self.checkpoint if weights is None else Checkpoint.read(weights, self.prefix)

    def read_config(self) -> dict[str, Any]:
        from ..configs import read_config

        return read_config(Path(self.name), self.checkpoint, self.ignore, self.detectron2)


class StoredConfigSource(ConfigSource):
    """The copy of a config that a run's checkpoint holds, or the modules that `roihead.save` described."""

    def __init__(self, name: str, config_json: str) -> None:
        super().__init__(name)
        self._json = config_json

    def read_config(self) -> dict[str, Any]:
        try:
            config = json.loads(self._json)
        except RecursionError:
            raise too_deep(f"the stored copy of {self.name}") from None
        if not isinstance(config, dict):
            raise ValueError(f"the stored copy of {self.name} is damaged")
        if MODULES_KEY not in config:
            check_nesting(config, f"the stored copy of {self.name}")
        return config

    def architecture(self, spec: ModelSpec, checkpoint: Checkpoint) -> nn.Module:
        config = self.read_config()
        if MODULES_KEY in config:
            return rebuild_modules(config, checkpoint.path)

        from ..configs import from_config

        model, _ = from_config(Path(self.name), config, checkpoint=None)
        return model
