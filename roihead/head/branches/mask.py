"""The mask branch: its default layers, its loss, and the part of `RoIHead` that runs them."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..box.layers import at_least_fp32, at_most_last
from ..box.stage import Trained, add_losses
from ..probe import probe
from ..sampling.samples import Samples, foreground, foreground_rows, matched_masks
from ..targets import GroundTruth
from .branch import RoIs

LossOfRows = Callable[[Tensor, Tensor, Samples], Tensor]


def kaiming_init(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            nn.init.zeros_(layer.bias)


class MaskLayers(nn.Sequential):
    """3 by 3 convolutions, named as in torchvision: [N, C, H, W] to [N, width, H, W]."""

    def __init__(self, in_channels: int, width: int = 256, depth: int = 4) -> None:
        inputs = [in_channels] + [width] * (depth - 1)
        super().__init__(
            *(nn.Sequential(nn.Conv2d(size, width, 3, padding=1), nn.ReLU(inplace=True)) for size in inputs)
        )
        kaiming_init(self)


class MaskPredictor(nn.Sequential):
    """[N, C, H, W] to logits [N, num_classes, 2H, 2W]. With `num_classes` 1, one mask serves every class."""

    def __init__(self, in_channels: int, num_classes: int, width: int = 256) -> None:
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv5_mask=nn.ConvTranspose2d(in_channels, width, 2, stride=2),
            relu=nn.ReLU(inplace=True),
            mask_fcn_logits=nn.Conv2d(width, num_classes, 1),
        )
        super().__init__(layers)
        kaiming_init(self)


def own_class(logits: Tensor, labels: Tensor) -> Tensor:
    """From [N, classes, M, M] to each row's [N, M, M] for its label, in at least fp32."""
    channel = at_most_last(labels.long(), logits.size(1))[:, None, None, None]
    return at_least_fp32(logits.gather(1, channel.expand(-1, 1, logits.size(2), logits.size(3)))[:, 0])


class MaskLoss(nn.Module):
    """The mean binary cross entropy of logits and targets [S, M, M]."""

    def forward(self, logits: Tensor, targets: Tensor, samples: Samples) -> Tensor:
        losses = functional.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")
        return (losses.mean([1, 2]) * samples.weights).mean()


class MaskBranch(nn.Module):
    """Its target and its output are "masks". Its layers are the head's own children, as in torchvision."""

    if TYPE_CHECKING:  # modules or None, whose exact types TorchScript must infer from each instance
        mask_roi_pool: Any
        mask_head: Any
        mask_predictor: Any
        mask_loss: Any
        cascade: Any
        in_channels: int
        num_classes: int
        background_last: bool
        aligned_masks: bool
        binary_mask_targets: bool

    def _add_masks(
        self, pool: nn.Module, head: nn.Module | None, predictor: nn.Module | None, loss: LossOfRows | None
    ) -> None:
        """Those that are not given are the usual ones, sized to fit. A last background needs no mask."""
        channels, classes, least = self.in_channels, self.num_classes, self.num_classes - self.background_last
        if head is None:
            head = MaskLayers(probe(pool, [], channels).size(1))
        if predictor is None:
            predictor = MaskPredictor(probe(pool, [head], channels).size(1), least)
        if (masks := probe(pool, [head, predictor], channels).size(1)) not in (1, classes, least):
            raise ValueError(f"mask_predictor gives {masks} masks, but must give 1, or {classes} for the classes")
        self.mask_roi_pool, self.mask_head, self.mask_predictor = pool, head, predictor
        self.mask_loss = loss or MaskLoss()

    def _check_mask_count(self, logits: Tensor, classes: int) -> None:
        if logits.size(1) > 1 and logits.size(1) < classes - int(self.background_last):
            raise ValueError(
                f"box_predictor gives {classes} classes, but mask_predictor only {logits.size(1)} masks. Replace both"
            )

    def _masks(self, features: list[Tensor], rois: RoIs, classes: int) -> Tensor:
        """[N, M, M] probabilities."""
        pooled = self.mask_roi_pool(features, rois.boxes, rois.image_index)
        if hasattr(self.mask_predictor, "takes_labels"):  # as an export's does
            total, stages = torch.sigmoid(self.mask_predictor(self.mask_head(pooled), rois.labels)[:, 0]), 1
        else:
            total, stages = self._own_mask(self.mask_predictor(self.mask_head(pooled)), rois, classes), 1
        for stage in self.cascade:
            if stage.mask_layers is not None:
                total, stages = total + self._own_mask(stage.mask_layers(pooled), rois, classes), stages + 1
        return total if stages == 1 else total / stages

    def _own_mask(self, logits: Tensor, rois: RoIs, classes: int) -> Tensor:
        if not torch.jit.is_scripting():  # ONNX cannot follow it, so a script is checked when it is made
            self._check_mask_count(logits, classes)
        return own_class(logits, rois.labels).sigmoid()

    def _train_masks(
        self, features: list[Tensor], samples: Samples, targets: list[dict[str, Tensor]], classes: int
    ) -> tuple[Tensor, Tensor]:
        """The loss, and each sample's logits [S, M, M]."""
        pooled = self.mask_roi_pool(features, samples.boxes, samples.image_index)
        return self._mask_loss(self.mask_predictor(self.mask_head(pooled)), samples, targets, classes)

    def _train_stage_masks(
        self,
        features: list[Tensor],
        losses: dict[str, Tensor],
        trained: Trained,
        gt: GroundTruth,
        targets: list[dict[str, Tensor]],
    ) -> None:
        """Adds the losses of a cascade's own mask layers."""
        for index, stage in enumerate(self.cascade):
            if stage.mask_layers is not None:
                every = trained.samples[index + 1]  # of which any may now be foreground
                own = foreground(every, foreground_rows(every, 1, every.boxes.size(0) if trained.padded else None), gt)
                logits = stage.mask_layers(self.mask_roi_pool(features, own.boxes, own.image_index))
                loss = self._mask_loss(logits, own, targets, trained.logits.size(1))[0] * stage.loss_weight
                add_losses(losses, {f"loss_mask_{index + 2}": loss}, "a cascade stage")

    def _mask_loss(
        self, logits: Tensor, samples: Samples, targets: list[dict[str, Tensor]], classes: int
    ) -> tuple[Tensor, Tensor]:
        self._check_mask_count(logits, classes)
        logits = own_class(logits, samples.gt_labels)
        size = logits.size(1), logits.size(2)
        wanted = matched_masks(targets, "masks", samples, samples.boxes, size, self.aligned_masks)
        return self.mask_loss(logits, (wanted >= 0.5).float() if self.binary_mask_targets else wanted, samples), logits
