"""One of torchvision's R-CNNs, by its name."""

import warnings
from typing import Any

from torch import nn

from ..checkpoints import Checkpoint
from ..spec import ModelSpec
from .base import BuiltModel, ModelSource, warn_of_random_weights

# Arguments of torchvision's builders that can be read from a checkpoint. Each is the length of the bias at this key.
_BIAS_KEYS = {
    "num_classes": "roi_heads.box_predictor.cls_score.bias",
    "num_keypoints": "roi_heads.keypoint_predictor.kps_score_lowres.bias",
}


class TorchvisionSource(ModelSource):
    """One of torchvision's R-CNNs. The weights are a checkpoint, or a name of published weights such as "DEFAULT"."""

    is_name = True

    def build(self, weights: str | None = None) -> BuiltModel:
        if not self._is_published(weights):
            return super().build(weights)
        models = self._models()
        class_names = models.get_model_weights(self.name)[weights].meta["categories"]
        return BuiltModel(models.get_model(self.name, weights=weights), list(class_names))

    def earlier_spec(self, weights: str | None) -> ModelSpec | None:
        return None if self._is_published(weights) else super().earlier_spec(weights)

    def build_from(self, checkpoint: Checkpoint | None) -> BuiltModel:
        if checkpoint is None:
            warn_of_random_weights("Pass --weights FILE, or --weights DEFAULT for COCO's")
            return BuiltModel(self._models().get_model(self.name, weights=None, weights_backbone=None), None)
        model = self._build_to_fit(checkpoint)
        checkpoint.load_into(model, self.name)
        return BuiltModel(model, checkpoint.notes.get("class_names"))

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
                f"{self.name} is not a config, module:factory, file.py:factory, or torchvision's {', '.join(names)}"
            )
        return models

    def _build_to_fit(self, checkpoint: Checkpoint) -> nn.Module:
        """Builds the model with the checkpoint's count of classes and keypoints, and its BatchNorm eps."""
        checkpoint.strip_prefix(_BIAS_KEYS.values())
        state = checkpoint.state
        counts = {argument: state[key].numel() for argument, key in _BIAS_KEYS.items() if key in state}
        model: nn.Module = self._models().get_model(self.name, weights=None, weights_backbone=None, **counts)
        eps = self._frozen_norm_eps(checkpoint)
        if eps is not None:
            for path, layer in model.named_modules():
                # FrozenBatchNorm2d stores no count of batches, whereas BatchNorm2d does.
                was_frozen = f"{path}.num_batches_tracked" not in state
                if isinstance(layer, nn.BatchNorm2d) and was_frozen:
                    layer.eps = eps
        return model

    def _frozen_norm_eps(self, checkpoint: Checkpoint) -> float | None:
        """Returns the eps that the frozen BatchNorm layers had in training, or None for the default.

        torchvision sets it to 0 with the COCO weights of its first ResNet-50 detectors, and no state dict says so.
        """
        first_norm = checkpoint.modules.get("backbone.body.bn1.", {})
        eps: float | None = first_norm.get("eps", checkpoint.notes.get("frozen_norm_eps"))
        if eps is not None:
            return eps
        has_frozen_norms = "backbone.body.bn1.running_var" in checkpoint.state and not any(
            "num_batches" in key for key in checkpoint.state
        )
        if not has_frozen_norms or not self.name.endswith("resnet50_fpn"):
            return None
        # torchvision's reference training script stores its command-line arguments under "args".
        arguments = getattr(checkpoint.notes.get("args"), "state", None)
        if isinstance(arguments, dict) and "weights" in arguments:
            started_from_coco = arguments["weights"] and "LEGACY" not in str(arguments["weights"])
            return 0.0 if started_from_coco else None
        warnings.warn(
            f"taking BatchNorm's eps to be 1e-5. If training started from {self.name}'s COCO weights it was 0, and "
            "results will differ a little: to be exact, give a file.py:factory that builds the model as training did",
            stacklevel=4,  # skips this method, `_build_to_fit` and `build_from`
        )
        return None
