"""One of torchvision's R-CNNs, by its name."""

from typing import Any

from torch import nn

from ..checkpoints import Checkpoint
from ..norm_eps import infer_eps, set_eps, stated_eps
from ..spec import ModelSpec
from .base import BuiltModel, ModelSource, built_with_names, random_weights_error

# Arguments of torchvision's builders that can be read from a checkpoint. Each is the length of the bias at this key.
_BIAS_KEYS = {
    "num_classes": "roi_heads.box_predictor.cls_score.bias",
    "num_keypoints": "roi_heads.keypoint_predictor.kps_score_lowres.bias",
}


class TorchvisionSource(ModelSource):
    """One of torchvision's R-CNNs. The weights are a checkpoint, or a name of published weights such as "DEFAULT"."""

    is_name = True

    def __init__(self, name: str, bn_eps: float | None = None) -> None:
        super().__init__(name)
        self.bn_eps = bn_eps

    def build(self, weights: str | None = None) -> BuiltModel:
        if not self._is_published(weights):
            return super().build(weights)
        if self.bn_eps is not None:
            raise ValueError(f"--bn-eps is for a checkpoint, and torchvision knows the eps of its weights {weights}")
        models = self._models()
        meta = models.get_model_weights(self.name)[weights].meta
        model = models.get_model(self.name, weights=weights)
        return BuiltModel(model, list(meta["categories"]), meta.get("keypoint_names"))

    def build_to_train(self, weights: str | None, spec: ModelSpec) -> BuiltModel:
        return self.build(weights) if self._is_published(weights) else super().build_to_train(weights, spec)

    def build_without_checkpoint(self) -> BuiltModel:
        raise random_weights_error(self.name, "--weights FILE, --weights DEFAULT for COCO's")

    def earlier_spec(self, weights: str | None) -> ModelSpec | None:
        return None if self._is_published(weights) else super().earlier_spec(weights)

    def build_from(self, checkpoint: Checkpoint | None) -> BuiltModel:
        if checkpoint is None:
            return BuiltModel(self._models().get_model(self.name, weights=None, weights_backbone=None), None)
        model = self._build_to_fit(checkpoint)
        checkpoint.load_into(model, self.name)
        return built_with_names(model, checkpoint)

    def follow_settings(self, model: nn.Module, checkpoint: Checkpoint) -> nn.Module:
        model = super().follow_settings(model, checkpoint)
        if self.bn_eps is not None:
            set_eps(model, self.bn_eps)
        elif stated_eps(checkpoint) is None:
            infer_eps(model, checkpoint, self.name)
        return model

    def architecture(self, spec: ModelSpec, checkpoint: Checkpoint) -> nn.Module:
        return self._build_to_fit(checkpoint)

    def _is_published(self, weights: str | None) -> bool:
        return weights in ("DEFAULT", *self._models().get_model_weights(self.name).__members__)

    def _models(self) -> Any:
        """Returns the module `torchvision.models`. Raises if torchvision is missing, or has no R-CNN of this name."""
        try:
            from torchvision import models
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"the model name {self.name} needs torchvision. Install it with pip") from error
        names = [name for name in models.list_models(models.detection) if "rcnn" in name]
        if self.name not in names:
            raise ValueError(
                f"{self.name} is not nano, small, medium, timm:NAME, a config, module:factory, file.py:factory, or "
                f"torchvision's {', '.join(names)}"
            )
        return models

    def _build_to_fit(self, checkpoint: Checkpoint) -> nn.Module:
        """Builds the model with the checkpoint's count of classes and keypoints, and any eps that it states."""
        checkpoint.strip_prefix(_BIAS_KEYS.values())
        checkpoint.fold_pruning_masks(model_keys=())
        state = checkpoint.state
        counts = {argument: state[key].numel() for argument, key in _BIAS_KEYS.items() if key in state}
        model: nn.Module = self._models().get_model(self.name, weights=None, weights_backbone=None, **counts)
        eps = stated_eps(checkpoint)
        if eps is not None:
            set_eps(model, eps)
        return model
