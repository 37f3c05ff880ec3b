"""The keypoint branch: its default layers, its loss, and the part of `RoIHead` that runs them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...ops import decode_keypoints
from ...ops.presets import Preset
from ..box.stage import add_losses
from ..layers import kaiming_init
from ..probe import probe
from ..resizing import last_layer, resize_layer
from ..sampling.samples import Samples, gather_targets
from ..targets import GroundTruth, check_per_object
from ..tensors import at_least_fp32
from .branch import BranchLossFunction, RoIs

VISIBLE = 2  # COCO's flag for a keypoint that can be seen. 1 is labelled but hidden, and 0 is not labelled


class KeypointLayers(nn.Sequential):
    """3 by 3 convolutions, named as in torchvision: [N, C, H, W] to [N, width, H, W]."""

    def __init__(self, in_channels: int, width: int = 512, depth: int = 8) -> None:
        super().__init__()
        for channels in [in_channels] + [width] * (depth - 1):
            self.extend([nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(inplace=True)])
        kaiming_init(self)


class KeypointPredictor(nn.Module):
    """Predicts heatmaps [N, num_keypoints, 4H, 4W] from [N, C, H, W]."""

    def __init__(self, in_channels: int, num_keypoints: int) -> None:
        super().__init__()
        self.kps_score_lowres = nn.ConvTranspose2d(in_channels, num_keypoints, 4, stride=2, padding=1)
        kaiming_init(self)

    def forward(self, x: Tensor) -> Tensor:
        return functional.interpolate(self.kps_score_lowres(x), scale_factor=2.0, mode="bilinear")


class KeypointLoss(nn.Module):
    """The mean cross entropy of heatmaps [S, K, H, W], where the true class is the cell that holds the keypoint.

    The keypoints are [S, K, 3]. A keypoint counts only if it is labelled and lies within its sample's box.
    """

    def forward(self, heatmaps: Tensor, keypoints: Tensor, samples: Samples) -> Tensor:
        height = heatmaps.size(2)
        width = heatmaps.size(3)
        column = _cell_index(keypoints[:, :, 0], samples.boxes[:, 0:1], samples.boxes[:, 2:3], width)
        row = _cell_index(keypoints[:, :, 1], samples.boxes[:, 1:2], samples.boxes[:, 3:4], height)
        is_valid = ((column >= 0) & (row >= 0) & (keypoints[:, :, 2] > 0)).flatten()
        true_cell = torch.where(is_valid, (row * width + column).flatten(), 0)
        logits = at_least_fp32(heatmaps).flatten(2).flatten(0, 1)
        losses = functional.cross_entropy(logits, true_cell, reduction="none")
        return (losses * is_valid).sum() / is_valid.sum().clamp(min=1)


class KeypointVisibility(nn.Module):
    """Predicts a logit [N, K] of whether each keypoint can be seen, from the features where its heatmap points."""

    def __init__(self, in_channels: int, num_keypoints: int) -> None:
        super().__init__()
        self.logits = nn.Conv2d(in_channels, num_keypoints, 3, padding=1)
        nn.init.normal_(self.logits.weight, std=0.001)
        self.visible_flag = VISIBLE  # a script cannot read a global

    def forward(self, features: Tensor, heatmaps: Tensor) -> Tensor:
        logits = functional.interpolate(self.logits(features), [heatmaps.size(2), heatmaps.size(3)], mode="bilinear")
        attention = at_least_fp32(heatmaps.detach()).flatten(2).softmax(2)
        return (at_least_fp32(logits).flatten(2) * attention).sum(2)

    def loss(self, logits: Tensor, keypoints: Tensor) -> Tensor:
        """Returns the mean binary cross entropy, over the objects that have any labelled keypoint.

        A keypoint counts even outside its sample's box. One that is not labelled has no position to judge that by,
        so leaving out the others would teach the layer that keypoints near an object's edge are hidden.
        """
        flags = keypoints[:, :, 2]
        is_visible = flags >= self.visible_flag
        is_valid = (flags > 0).any(1, keepdim=True).expand_as(flags)
        losses = functional.binary_cross_entropy_with_logits(logits, is_visible.to(logits.dtype), reduction="none")
        return (losses * is_valid).sum() / is_valid.sum().clamp(min=1)


def _cell_index(position: Tensor, low: Tensor, high: Tensor, num_cells: int) -> Tensor:
    """Returns a position's cell along one side of its box, or -1 outside. The far edge belongs to the last cell."""
    cell = ((position - low) * (num_cells / (high - low))).floor()
    cell = torch.where(position == high, num_cells - 1.0, cell)
    return torch.where((cell >= 0) & (cell < num_cells), cell, -1.0).long()


def split_keypoint_scores(keypoints: Tensor, visible: Tensor | None) -> tuple[Tensor, Tensor]:
    """Converts x, y and score [N, K, 3] to torchvision's form: x, y and a visibility of 1 or 0, and the scores [N, K].

    `visible` [N, K] are the probabilities that the keypoints can be seen. Without them, all are visible.
    """
    scores = keypoints[:, :, 2]
    visibility = torch.ones_like(scores) if visible is None else (visible >= 0.5).to(scores.dtype)
    return torch.cat([keypoints[:, :, :2], visibility[:, :, None]], dim=2), scores


class KeypointBranch(nn.Module):
    """Predicts and trains "keypoints". It is a mixin of `RoIHead`, so that its layers have torchvision's keys."""

    if TYPE_CHECKING:  # modules or None, whose exact types TorchScript must infer from each instance
        keypoint_roi_pool: Any
        keypoint_head: Any
        keypoint_predictor: Any
        keypoint_loss: Any
        keypoint_visibility: Any
        in_channels: int
        num_keypoints: int
        _shares_outputs: bool

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets an attribute. A new predictor with torchvision's layer name also updates `num_keypoints`."""
        super().__setattr__(name, value)
        if name == "keypoint_predictor" and isinstance(getattr(value, "kps_score_lowres", None), nn.ConvTranspose2d):
            self.num_keypoints = value.kps_score_lowres.out_channels

    def _init_keypoints(
        self,
        pool: nn.Module | None,
        head: nn.Module | None,
        predictor: nn.Module | None,
        loss: BranchLossFunction | None,
        num_keypoints: int,
        preset: Preset,
    ) -> None:
        """Adds the branch, unless `pool` is None. Any other part that is None gets its default, sized to fit."""
        if pool is not None:
            if head is None:
                head = KeypointLayers(probe(pool, [], self.in_channels).size(1))
            if predictor is None:
                predictor = KeypointPredictor(probe(pool, [head], self.in_channels).size(1), num_keypoints)
            num_keypoints = probe(pool, [head, predictor], self.in_channels).size(1)
            loss = loss or KeypointLoss()
        self.keypoint_roi_pool = pool
        self.keypoint_head = head
        self.keypoint_predictor = predictor
        self.keypoint_loss = loss
        self.keypoint_visibility = None
        self.num_keypoints = num_keypoints
        self.softmax_keypoint_scores = preset.softmax_keypoint_scores

    def _init_keypoint_visibility(self) -> None:
        if self.keypoint_head is None:
            raise ValueError("keypoint_visibility needs a keypoint branch")
        channels = probe(self.keypoint_roi_pool, [self.keypoint_head], self.in_channels).size(1)
        self.keypoint_visibility = KeypointVisibility(channels, self.num_keypoints).train(self.training)

    def set_keypoints(self, num_keypoints: int, kept: Mapping[int, int] | None = None) -> None:
        """Changes the keypoints of the predictor's last layer. A head with no keypoint branch is left unchanged.

        Args:
            kept: maps the new index of each keypoint that keeps its weights to its old index. The others get random
                weights. With None, all keypoints are kept if their number stays the same, and otherwise none is.
        """
        if self.keypoint_head is not None and (kept is not None or num_keypoints != self.num_keypoints):
            resize_layer(last_layer(self.keypoint_predictor), num_keypoints, kept=kept)
            if self.keypoint_visibility is not None:
                resize_layer(self.keypoint_visibility.logits, num_keypoints, kept=kept)
            self.num_keypoints = num_keypoints

    def _keypoint_kinds(self) -> dict[str, str]:
        """Returns {"keypoints": its kind} if the head has a keypoint branch, and otherwise an empty dict."""
        kinds: dict[str, str] = {}
        if self.keypoint_head is not None:
            kinds["keypoints"] = "points"
        return kinds

    def _keypoint_row_shapes(self) -> dict[str, list[int]]:
        """Returns {"keypoints": the shape of one object's keypoints}, or an empty dict with no keypoint branch."""
        return {} if self.keypoint_head is None else {"keypoints": [self.num_keypoints, 3]}

    def _check_keypoint_targets(self, targets: list[dict[str, Tensor]]) -> None:
        if self.keypoint_head is not None:
            check_per_object(targets, "keypoints", [self.num_keypoints, 3])

    def _predict_heatmaps(self, features: list[Tensor], rois: RoIs) -> tuple[Tensor, Tensor]:
        """Returns the keypoint head's features, and the heatmaps."""
        keypoint_features = self.keypoint_head(self.keypoint_roi_pool(features, rois.boxes, rois.image_index))
        return keypoint_features, self.keypoint_predictor(keypoint_features)

    def _decode_heatmaps(self, heatmaps: Tensor, rois: RoIs) -> Tensor:
        """Returns [N, num_keypoints, 3]: x, y and score."""
        return decode_keypoints(heatmaps.detach(), rois.boxes, self.softmax_keypoint_scores)

    def _train_keypoints(
        self,
        features: list[Tensor],
        rois: RoIs,
        samples: Samples,
        gt: GroundTruth,
        targets: list[dict[str, Tensor]],
        losses: dict[str, Tensor],
        earlier: dict[str, Tensor],
    ) -> None:
        """Adds the keypoint loss to `losses`, and the predicted keypoints to `earlier`."""
        keypoint_features, heatmaps = self._predict_heatmaps(features, rois)
        gt_keypoints = gather_targets(targets, "keypoints", samples, gt, row_shape=[self.num_keypoints, 3])
        loss = self.keypoint_loss(heatmaps, gt_keypoints.float(), samples)
        add_losses(losses, {"loss_keypoint": loss}, "the keypoint branch")
        if self._shares_outputs:
            earlier["keypoints"] = self._decode_heatmaps(heatmaps, rois)
        if self.keypoint_visibility is not None:
            logits = self.keypoint_visibility(keypoint_features, heatmaps)
            loss = self.keypoint_visibility.loss(logits, gt_keypoints)
            add_losses(losses, {"loss_keypoint_visibility": loss}, "the keypoint branch")
            if self._shares_outputs:
                earlier["keypoints_visible"] = logits.sigmoid()
