"""The mask branch: its default layers, its loss, and the part of `RoIHead` that runs them."""

from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...ops.presets import Preset
from ..box.stage import StageResults, add_losses
from ..layers import kaiming_init
from ..probe import probe
from ..resizing import ClassChange, last_layer, resize_for_classes
from ..sampling.samples import Samples, crop_target_masks, foreground_rows, foreground_samples, samples_with_masks
from ..stand_ins import StandIns
from ..targets import GroundTruth
from ..tensors import at_least_fp32, clamp_index
from .branch import BranchLossFunction, RoIs
from .hybrid import MaskChain


class MaskLayers(nn.Sequential):
    """3 by 3 convolutions, named as in torchvision: [N, C, H, W] to [N, width, H, W]."""

    def __init__(self, in_channels: int, width: int = 256, depth: int = 4) -> None:
        super().__init__()
        for channels in [in_channels] + [width] * (depth - 1):
            self.append(nn.Sequential(nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(inplace=True)))
        kaiming_init(self)


class MaskPredictor(nn.Sequential):
    """Predicts logits [N, num_classes, 2H, 2W] from [N, C, H, W]. With `num_classes` 1, one mask serves every class."""

    def __init__(self, in_channels: int, num_classes: int, width: int = 256) -> None:
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv5_mask=nn.ConvTranspose2d(in_channels, width, 2, stride=2),
            relu=nn.ReLU(inplace=True),
            mask_fcn_logits=nn.Conv2d(width, num_classes, 1),
        )
        super().__init__(layers)
        kaiming_init(self)


def select_class_masks(logits: Tensor, labels: Tensor) -> Tensor:
    """Selects each row's mask for its label: from [N, classes or 1, M, M] to [N, M, M], in at least fp32."""
    # The clamp sends every label to channel 0 of class-agnostic logits.
    channel = clamp_index(labels.long(), logits.size(1))[:, None, None, None]
    index = channel.expand(-1, 1, logits.size(2), logits.size(3))
    return at_least_fp32(logits.gather(1, index)[:, 0])


class MaskLoss(nn.Module):
    """The mean binary cross entropy of logits and targets [S, M, M]."""

    def forward(self, logits: Tensor, targets: Tensor, samples: Samples) -> Tensor:
        losses = functional.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")
        return (losses.mean([1, 2]) * samples.weights).mean()


class MaskBranch(StandIns):
    """Predicts and trains "masks". It is a mixin of `RoIHead`, so that its layers have torchvision's keys."""

    if TYPE_CHECKING:  # modules or None, whose exact types TorchScript must infer from each instance
        mask_roi_pool: Any
        mask_head: Any
        mask_predictor: Any
        mask_loss: Any
        cascade: Any
        in_channels: int
        num_classes: int
        background_last: bool
        _shares_outputs: bool

    def _init_masks(
        self,
        pool: nn.Module | None,
        head: nn.Module | None,
        predictor: nn.Module | None,
        loss: BranchLossFunction | None,
        preset: Preset,
    ) -> None:
        """Adds the branch, unless `pool` is None. Any other part that is None gets its default, sized to fit."""
        self.aligned_masks = preset.aligned
        self.binary_mask_targets = preset.binary_mask_targets
        self.mask_threshold = 0.5
        if pool is None:
            if any(stage.mask_layers is not None for stage in self.cascade):
                raise ValueError("a cascade stage has mask_layers, so the head needs a mask branch")
        else:
            min_masks = self._min_masks(self.num_classes)
            if head is None:
                head = MaskLayers(probe(pool, [], self.in_channels).size(1))
            if predictor is None:
                predictor = MaskPredictor(probe(pool, [head], self.in_channels).size(1), min_masks)
            num_masks = probe(pool, [head, predictor], self.in_channels).size(1)
            if num_masks not in (1, min_masks, self.num_classes):
                raise ValueError(
                    f"mask_predictor gives {num_masks} masks, but must give 1, or {self.num_classes} for the classes"
                )
            loss = loss or MaskLoss()
        self.mask_roi_pool = pool
        self.mask_head = head
        self.mask_predictor = predictor
        self.mask_loss = loss

    def _mask_kinds(self) -> dict[str, str]:
        """Returns {"masks": its kind} if the head has a mask branch, and otherwise an empty dict."""
        kinds: dict[str, str] = {}
        if self.mask_head is not None:
            kinds["masks"] = "masks"
        return kinds

    def _min_masks(self, num_classes: int) -> int:
        """Returns how many masks a predictor needs for one per class. If the background is last, it needs no mask."""
        return num_classes - 1 if self.background_last else num_classes

    def check_mask_count(self, num_masks: int, num_classes: int) -> None:
        """Raises an error unless a predictor of this many masks is class-agnostic, or has one for each class."""
        if num_masks > 1 and num_masks < self._min_masks(num_classes):
            raise ValueError(
                f"box_predictor gives {num_classes} classes, but mask_predictor only {num_masks} masks. Replace both"
            )

    def _check_masks_for_script(self) -> None:
        """Checks the count of masks ahead of time, since the ONNX exporter cannot follow that check in a script."""
        if self.mask_head is not None:
            logits = probe(self.mask_roi_pool, [self.mask_head, self.mask_predictor], self.in_channels)
            self.check_mask_count(logits.size(1), self.num_classes)

    def _change_mask_classes(self, change: ClassChange) -> None:
        for layer in self.mask_output_layers():
            resize_for_classes(layer, change)

    def mask_output_layers(self) -> list[nn.Module | None]:
        """Returns the last layer of each mask predictor, or None for a custom predictor that has no known layer."""
        if isinstance(self.mask_head, MaskChain):  # it holds the predictors
            predictors = [stage.predictor for stage in self.mask_head.stages]
        else:
            predictors = [self.mask_predictor, *(stage.mask_layers for stage in self.cascade)]
        return [last_layer(predictor) for predictor in predictors if predictor is not None]

    def _predict_masks(self, features: list[Tensor], rois: RoIs, num_classes: int) -> Tensor:
        """Returns the probabilities [N, M, M], averaged over the stages that have masks."""
        pooled = self.mask_roi_pool(features, rois.boxes, rois.image_index)
        mask_features = self.mask_head(pooled)
        # The export may swap in a `LeanMaskPredictor`, which takes the labels and computes only each label's mask.
        if hasattr(self.mask_predictor, "takes_labels"):
            total = torch.sigmoid(self.mask_predictor(mask_features, rois.labels)[:, 0])
        else:
            total = self._mask_probabilities(self.mask_predictor(mask_features), rois, num_classes)
        num_stages = 1
        for stage in self.cascade:
            if stage.mask_layers is not None:
                total = total + self._mask_probabilities(stage.mask_layers(pooled), rois, num_classes)
                num_stages += 1
        return total if num_stages == 1 else total / num_stages

    def _mask_probabilities(self, logits: Tensor, rois: RoIs, num_classes: int) -> Tensor:
        if not torch.jit.is_scripting():  # a script has passed `_check_masks_for_script`
            self.check_mask_count(logits.size(1), num_classes)
        return select_class_masks(logits, rois.labels).sigmoid()

    def _train_masks(
        self,
        features: list[Tensor],
        samples: Samples,
        stage_results: StageResults,
        gt: GroundTruth,
        targets: list[dict[str, Tensor]],
        losses: dict[str, Tensor],
        earlier: dict[str, Tensor],
    ) -> None:
        """Adds the mask losses of all stages to `losses`, and the first stage's masks to `earlier`."""
        num_classes = stage_results.logits.size(1)
        pooled = self.mask_roi_pool(features, samples.boxes, samples.image_index)
        logits = self.mask_predictor(self.mask_head(pooled))
        loss, true_class_logits = self._compute_mask_loss(logits, samples, gt, targets, num_classes)
        add_losses(losses, {"loss_mask": loss}, "the mask branch")
        if self._shares_outputs:
            earlier["masks"] = true_class_logits.sigmoid()

        for index, stage in enumerate(self.cascade):
            if stage.mask_layers is not None:
                stage_samples = stage_results.samples[index + 1]
                # After rematching, any row may be foreground, so a padded step must keep every row. Treating the batch
                # as one image with that many rows makes `foreground_rows` return them all.
                max_rows = stage_samples.boxes.size(0) if stage_results.padded else None
                rows = foreground_rows(stage_samples, num_images=1, max_per_image=max_rows)
                foreground = foreground_samples(stage_samples, rows, gt)
                modes = self._pause_statistics(foreground, stage_results.padded)
                logits = stage.mask_layers(self.mask_roi_pool(features, foreground.boxes, foreground.image_index))
                self._resume_statistics(modes)
                loss, _ = self._compute_mask_loss(logits, foreground, gt, targets, num_classes)
                stage_number = index + 2  # the head itself is stage 1
                add_losses(losses, {f"loss_mask_{stage_number}": loss * stage.loss_weight}, "a cascade stage")

    def _compute_mask_loss(
        self, logits: Tensor, samples: Samples, gt: GroundTruth, targets: list[dict[str, Tensor]], num_classes: int
    ) -> tuple[Tensor, Tensor]:
        """Returns the loss, and each sample's logits [S, M, M] for its true class."""
        self.check_mask_count(logits.size(1), num_classes)
        logits = select_class_masks(logits, samples.gt_labels)
        size = (logits.size(1), logits.size(2))
        gt_masks = crop_target_masks(targets, "masks", samples, samples.boxes, size, self.aligned_masks)
        if self.binary_mask_targets:
            gt_masks = (gt_masks >= 0.5).float()
        return self.mask_loss(logits, gt_masks, samples_with_masks(samples, targets, gt)), logits
