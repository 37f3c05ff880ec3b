"""The module that joins the branches."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops import Detections, PyramidRoIAlign, decode_keypoints, select_detections, valid_rows
from ..ops._regions import FirstMap, MapPooler
from ..ops.padding import into_slots, real_slots
from ..ops.presets import TORCHVISION, Preset
from .box import BoxLoss, complete_box
from .cascade import CascadeStage, best_class_deltas, scale_gradient, usual_stages
from .coder import Coder, coder_of, decode
from .keypoint import KeypointLoss, complete_keypoint
from .mask import MaskLoss, complete_mask, crop_targets, own_class
from .probe import probe
from .sampling import Sampler, Samples, candidates, foreground, gather_samples, into_images, matched
from .targets import GroundTruth, check_per_object, check_shapes, check_values, pad_targets

_TAKEN_NAMES = {*Detections._fields, "masks", "keypoints", "keypoints_scores", "images", "image_sizes"}


class _Scored(NamedTuple):
    """What the last box stage makes of N real proposals."""

    proposals: Tensor  # [B, R, 4]: the boxes that it pooled
    position: Tensor  # [B, R] int64: each slot's row among the N
    vectors: Tensor  # [N, ...]
    logits: Tensor  # [N, num_classes]
    deltas: Tensor  # [N, 4 * n]
    coder: Coder


def _follow(values: Tensor, scored: _Scored, found: Detections) -> Tensor:
    """From the proposals' `values` [N, n] to those of the detections that came from them, [B, D, n]."""
    spare = torch.zeros_like(found.source[:, :1]).long()  # there may be no slots at all
    row = torch.cat([scored.position, spare], dim=1).gather(1, found.source.long())
    return torch.where(real_slots(found.count, row.size(1)).unsqueeze(2), values[row], 0.0)


class RoIHead(nn.Module):
    """The second stage of a detector: from features and proposals to detections or, given targets, to losses.

    Each branch is a pooler, a head, a predictor and a loss. Any that you leave out is the usual one, sized to fit the
    rest. A pooler is called with (features, boxes [K, 4], image_index [K]). One of roihead.ops' poolers of a
    single map, such as `RoIPool`, also serves, and gets the first.

    Args:
        in_channels: of each feature map.
        num_classes: with the background.
        strides: of the feature maps, finest first.
        masks: whether there is a mask branch. Giving any of its parts also makes one.
        num_keypoints: if not 0, there is a keypoint branch. Giving its predictor also makes one.
        cascade: True adds the usual second and third box stages. Or give the stages after the first.
        branches: your own, by the name of their output. docs/training.md describes them.
        relation: a `roihead.ops.Relation`, between the first stage's box head and its predictor.
        box_predictor: gives logits [K, num_classes], and deltas [K, 4 * num_classes] or [K, 4].
        box_loss: from (logits, deltas, samples) to a dict of losses.
        mask_predictor: gives logits [K, num_classes, M, M], or [K, 1, M, M].
        mask_loss: from (logits of the true class [S, M, M], targets [S, M, M], samples) to a loss.
        keypoint_predictor: gives heatmaps [K, num_keypoints, H, W].
        keypoint_loss: from (heatmaps, true keypoints [S, num_keypoints, 3], samples) to a loss.
        sampler: picks the RoIs to train on.
        score_thresh: a detection's score is greater.
        nms_thresh: a detection overlaps no better one of its class by more.
        detections_per_img: D.
        nms_across_classes: whether detections of different classes suppress each other too.
        preset: the conventions of the library whose results to reproduce.
    """

    # TorchScript compiles no code for a branch that is absent.
    __constants__ = ("_has_instance_branches",)

    coder: Coder

    if TYPE_CHECKING:  # modules or None, whose exact types TorchScript must infer from each instance
        cascade: Any
        branches: Any
        mask_roi_pool: Any
        mask_head: Any
        mask_predictor: Any
        mask_loss: Any
        keypoint_roi_pool: Any
        keypoint_head: Any
        keypoint_predictor: Any

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        strides: Sequence[float] = (4, 8, 16, 32),
        *,
        masks: bool = False,
        num_keypoints: int = 0,
        cascade: bool | Sequence[CascadeStage] = False,
        branches: Mapping[str, nn.Module] | None = None,
        relation: nn.Module | None = None,
        box_pool: nn.Module | None = None,
        box_head: nn.Module | None = None,
        box_predictor: nn.Module | None = None,
        box_loss: Callable[[Tensor, Tensor, Samples], dict[str, Tensor]] | None = None,
        mask_pool: nn.Module | None = None,
        mask_head: nn.Module | None = None,
        mask_predictor: nn.Module | None = None,
        mask_loss: Callable[[Tensor, Tensor, Samples], Tensor] | None = None,
        keypoint_pool: nn.Module | None = None,
        keypoint_head: nn.Module | None = None,
        keypoint_predictor: nn.Module | None = None,
        keypoint_loss: Callable[[Tensor, Tensor, Samples], Tensor] | None = None,
        sampler: Sampler | None = None,
        score_thresh: float = 0.05,
        nms_thresh: float = 0.5,
        detections_per_img: int = 100,
        nms_across_classes: bool = False,
        preset: Preset = TORCHVISION,
    ) -> None:
        super().__init__()
        if num_classes < 2:
            raise ValueError(f"num_classes includes the background, so it must be at least 2, not {num_classes}")
        if taken := _TAKEN_NAMES & set(branches or ()):
            raise ValueError(f"a branch cannot be named {taken.pop()!r}, which is already an input or an output")
        self.in_channels = in_channels
        self.num_classes = num_classes
        self.strides = [float(stride) for stride in strides]
        self.sampler = sampler or Sampler()
        self.score_thresh = float(score_thresh)
        self.nms_thresh = float(nms_thresh)
        self.detections_per_img = detections_per_img
        self.nms_across_classes = nms_across_classes
        self.background_last = preset.background_last
        self.min_size = float(preset.min_size)
        self.aligned_masks = preset.aligned
        self.binary_mask_targets = preset.binary_mask_targets
        self.softmax_keypoint_scores = preset.softmax_keypoint_scores
        self.average_logits = preset.average_logits

        def pooler(given: nn.Module | None, size: int) -> nn.Module:
            if given is None:
                return PyramidRoIAlign(size, strides, preset=preset)
            return FirstMap(given) if isinstance(given, MapPooler) else given

        # The layers are direct children under torchvision's names, so that the state dicts agree even once scripted.
        self.box_roi_pool = pool = pooler(box_pool, 7)
        self.box_head, predictor = complete_box(pool, box_head, box_predictor, in_channels, num_classes, bool(cascade))
        self.relation = relation
        self.box_predictor = predictor
        self.coder = coder_of(preset)
        self.box_loss = box_loss or BoxLoss(preset)
        if isinstance(cascade, bool):
            cascade = usual_stages(probe(pool, [], in_channels).numel(), num_classes, preset) if cascade else []
        self.cascade = nn.ModuleList(cascade)

        self.mask_roi_pool = self.mask_head = self.mask_predictor = self.mask_loss = None
        if masks or any(part is not None for part in (mask_pool, mask_head, mask_predictor, mask_loss)):
            self.mask_roi_pool = pool = pooler(mask_pool, 14)
            self.mask_head, self.mask_predictor = complete_mask(
                pool, mask_head, mask_predictor, in_channels, num_classes, preset.background_last
            )
            self.mask_loss = mask_loss or MaskLoss()
        elif any(stage.mask_layers is not None for stage in cascade):
            raise ValueError("a cascade stage has mask_layers, so the head needs a mask branch")

        self.num_keypoints = 0
        self.keypoint_roi_pool = self.keypoint_head = self.keypoint_predictor = self.keypoint_loss = None
        if num_keypoints or keypoint_predictor is not None:
            self.keypoint_roi_pool = pool = pooler(keypoint_pool, 14)
            self.keypoint_head, self.keypoint_predictor, self.num_keypoints = complete_keypoint(
                pool, keypoint_head, keypoint_predictor, in_channels, num_keypoints
            )
            self.keypoint_loss = keypoint_loss or KeypointLoss()
        elif any(part is not None for part in (keypoint_pool, keypoint_head, keypoint_loss)):
            raise ValueError("a keypoint branch needs num_keypoints or keypoint_predictor")

        self.branches = nn.ModuleDict(branches)
        optional = (
            ["masks"] * (self.mask_head is not None) + ["keypoints"] * (self.num_keypoints > 0) + list(self.branches)
        )
        self.output_names = [*Detections._fields, *optional]
        self._has_instance_branches = bool(optional)
        # For the export of a scripted head, whose class is gone.
        self.overrides_call = type(self).forward is not RoIHead.forward or type(self).detect is not RoIHead.detect

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "box_predictor" and isinstance(getattr(value, "cls_score", None), nn.Linear):
            self.num_classes = value.cls_score.out_features  # swapping the predictor is how fine-tuning usually starts

    def forward(
        self,
        features: list[Tensor],
        proposals: Tensor,
        proposal_count: Tensor,
        image_sizes: Tensor,
        targets: list[dict[str, Tensor]] | None = None,
    ) -> dict[str, Tensor]:
        """Detects or, given targets, computes the losses. Either works in training and in eval mode.

        Args:
            features: [B, C, H, W] for each stride. Any further maps are ignored.
            proposals: [B, R, 4], padded.
            proposal_count: [B] integers: how many of an image's proposals are real.
            image_sizes: [B, 2] integers: each image's height and width before padding.
            targets: for each image, `boxes` [N, 4] and `labels` [N] and, for those branches, `masks` [N, H, W] of
                bool or uint8 and `keypoints` [N, num_keypoints, 3] as x, y and whether each is labelled.

        Returns:
            The scalar losses by name. Or the fields of `roihead.ops.Detections` by name, with `masks` [B, D, M, M] as
            probabilities within each box, `keypoints` [B, D, num_keypoints, 3] as x, y and score, and your branches'.
        """
        if targets is None:
            return self.detect(features, proposals, proposal_count, image_sizes)
        if not torch.jit.is_scripting():  # noqa: SIM102, since TorchScript must skip the whole block
            if torch.compiler.is_compiling():  # the checks read values, whose shapes change at every step
                gt = torch.compiler.disable(self._ground_truth)(targets, proposals)
                return self.losses(features, proposals, proposal_count, image_sizes, gt, targets)
        return self.losses(
            features, proposals, proposal_count, image_sizes, self._ground_truth(targets, proposals), targets
        )

    def detect(
        self, features: list[Tensor], proposals: Tensor, proposal_count: Tensor, image_sizes: Tensor
    ) -> dict[str, Tensor]:
        values = self.detect_tensors(features, proposals, proposal_count, image_sizes)
        if self._has_instance_branches:
            return {name: values[index] for index, name in enumerate(self.output_names)}
        else:  # a literal, which ONNX can follow when it is scripted
            return {
                "boxes": values[0],
                "scores": values[1],
                "labels": values[2],
                "source": values[3],
                "count": values[4],
            }

    # Not torch.jit.export, which would hide the defaults from `detect`. A scripted head has it all the same.
    def detect_tensors(
        self,
        features: list[Tensor],
        proposals: Tensor,
        proposal_count: Tensor,
        image_sizes: Tensor,
        thresholds: tuple[Tensor, Tensor] | None = None,
        details: bool = False,
    ) -> list[Tensor]:
        """The detections in the order of `output_names`, since ONNX cannot follow a dict that TorchScript adds to.

        Only the export passes the last two arguments, so an override that serves none of its options may lack them.

        Args:
            thresholds: a score and an IoU threshold, [1] each, in place of the head's own.
            details: appends each detection's probability for every class [B, D, num_classes], and the last box
                head's output for its RoI [B, D, F].
        """
        return self._detect_tensors(features, proposals, proposal_count, image_sizes, thresholds, details)

    def _detect_tensors(
        self,
        features: list[Tensor],
        proposals: Tensor,
        proposal_count: Tensor,
        image_sizes: Tensor,
        thresholds: tuple[Tensor, Tensor] | None,
        details: bool,
    ) -> list[Tensor]:
        """Apart, since an override cannot call `super()` in TorchScript."""
        scored = self._score(features, proposals, proposal_count, image_sizes)
        if thresholds is None:
            thresholds = self._threshold(self.score_thresh, proposals), self._threshold(self.nms_thresh, proposals)
        found = self._select(scored, proposal_count, image_sizes, thresholds)
        outputs = [found.boxes, found.scores, found.labels, found.source, found.count]
        if self._has_instance_branches:
            rows = valid_rows(found.boxes, found.count)
            labels = found.labels.flatten().index_select(0, rows.slot).long()
            if self.mask_head is not None:
                masks = self._masks(features, rows.boxes, rows.image_index, labels)
                outputs.append(into_slots(masks, rows, found.count))
            if self.keypoint_head is not None:
                heatmaps = self._heatmaps(features, rows.boxes, rows.image_index)
                keypoints = decode_keypoints(heatmaps.detach(), rows.boxes, self.softmax_keypoint_scores)
                outputs.append(into_slots(keypoints, rows, found.count))
            for branch in self.branches.values():
                outputs.append(into_slots(branch(features, rows.boxes, rows.image_index, labels), rows, found.count))
        if details:
            outputs.append(_follow(scored.logits.float().softmax(1), scored, found))
            outputs.append(_follow(scored.vectors.flatten(1).float(), scored, found))
        return outputs

    def losses(
        self,
        features: list[Tensor],
        proposals: Tensor,
        proposal_count: Tensor,
        image_sizes: Tensor,
        gt: GroundTruth,
        targets: list[dict[str, Tensor]],
    ) -> dict[str, Tensor]:
        boxes = candidates(proposals, proposal_count, gt)
        image_index, row, gt_index = self.sampler(boxes, gt)
        samples = gather_samples(boxes[image_index, row], image_index, gt_index, gt)
        losses, stage_samples = self._box_losses(features, samples, image_sizes, gt)
        if self._has_instance_branches:
            samples = foreground(samples, gt)
            if self.mask_loss is not None:
                pooled = self.mask_roi_pool(features, samples.boxes, samples.image_index)
                losses["loss_mask"] = self._mask_loss(self.mask_predictor(self.mask_head(pooled)), samples, targets)
                for index, stage in enumerate(self.cascade):
                    if stage.mask_layers is not None:
                        own = foreground(stage_samples[index], gt)
                        logits = stage.mask_layers(self.mask_roi_pool(features, own.boxes, own.image_index))
                        losses[f"loss_mask_{index + 2}"] = self._mask_loss(logits, own, targets) * stage.loss_weight
            if self.keypoint_loss is not None:
                heatmaps = self._heatmaps(features, samples.boxes, samples.image_index)
                keypoints = matched(targets, "keypoints", samples, gt, [self.num_keypoints, 3])
                losses["loss_keypoint"] = self.keypoint_loss(heatmaps, keypoints.float(), samples)
            for name, branch in self.branches.items():
                outputs = branch(features, samples.boxes, samples.image_index, samples.gt_labels)
                losses["loss_" + name] = branch.loss(outputs, matched(targets, name, samples, gt), samples)
        return losses

    def check_targets(self, targets: list[dict[str, Tensor]], images: int) -> None:
        """Raises an error that names the image and the object."""
        check_shapes(targets, images)
        if self.mask_head is not None:
            check_per_object(targets, "masks", [-1, -1])
        if self.keypoint_head is not None:
            check_per_object(targets, "keypoints", [self.num_keypoints, 3])
        for name in self.branches.keys():  # noqa: SIM118, since TorchScript needs the call
            check_per_object(targets, name)
        first_label = 0 if self.background_last else 1
        check_values(targets, first_label, first_label + self.num_classes - 2)

    def _ground_truth(self, targets: list[dict[str, Tensor]], proposals: Tensor) -> GroundTruth:
        self.check_targets(targets, proposals.size(0))
        return pad_targets(targets, proposals.device)

    def _score(self, features: list[Tensor], proposals: Tensor, count: Tensor, image_sizes: Tensor) -> _Scored:
        rows = valid_rows(proposals, count)
        boxes, position = rows.boxes, rows.position.long()
        x = self.box_head(self.box_roi_pool(features, boxes, rows.image_index))
        if self.relation is not None:
            related = self.relation(x.flatten(1)[position], proposals, count).flatten(0, 1)
            spare = torch.zeros_like(x[:1].flatten(1))  # there may be no slots at all
            x = torch.cat([related, spare])[rows.slot.long()]
        logits, deltas = self.box_predictor(x)
        coder = self.coder
        if len(self.cascade) > 0:
            total = self._vote(logits)
            for stage in self.cascade:
                own_deltas = best_class_deltas(logits, deltas, self.background_last)
                boxes = decode(coder, boxes, own_deltas, image_sizes.index_select(0, rows.image_index))
                x = stage.box_head(self.box_roi_pool(features, boxes, rows.image_index))
                logits, deltas = stage.box_predictor(x)
                coder, total = stage.coder, total + self._vote(logits)
            # The softmax of the logarithm of summed probabilities is their mean.
            proposals, logits = boxes[position], total / (1 + len(self.cascade)) if self.average_logits else total.log()
        return _Scored(proposals, position, x, logits, deltas, coder)

    def _vote(self, logits: Tensor) -> Tensor:
        return logits.float() if self.average_logits else logits.float().softmax(1)

    def _threshold(self, value: float, like: Tensor) -> Tensor:
        return torch.full([1], value, dtype=torch.float32, device=like.device)

    def _select(
        self, scored: _Scored, count: Tensor, image_sizes: Tensor, thresholds: tuple[Tensor, Tensor]
    ) -> Detections:
        return select_detections(
            scored.proposals,
            count,
            image_sizes,
            scored.logits[scored.position],
            scored.deltas[scored.position],
            thresholds[0],
            thresholds[1],
            self.detections_per_img,
            self.nms_across_classes,
            self.background_last,
            scored.coder.weights,
            scored.coder.means,
            scored.coder.max_log_scale,
            scored.coder.clamp_both_signs,
            self.min_size,
        )

    def _box_losses(
        self, features: list[Tensor], samples: Samples, image_sizes: Tensor, gt: GroundTruth
    ) -> tuple[dict[str, Tensor], list[Samples]]:
        """The losses, and the samples of each stage after the first."""
        x = self.box_head(self._pool_samples(features, samples))
        if self.relation is not None:
            images, image, most = gt.boxes.size(0), samples.image_index, self.sampler.samples_per_image
            vectors, row = into_images(x.flatten(1), samples, images, most)
            count = (image == torch.arange(images, device=image.device)[:, None]).sum(1)
            x = self.relation(vectors, into_images(samples.boxes, samples, images, most)[0], count)[image, row]
        logits, deltas = self.box_predictor(x)
        losses: dict[str, Tensor] = self.box_loss(logits, deltas, samples)
        coder = self.coder
        stage_samples: list[Samples] = []
        for index, stage in enumerate(self.cascade):
            own_deltas = best_class_deltas(logits, deltas, self.background_last)
            boxes = decode(coder, samples.boxes, own_deltas, image_sizes[samples.image_index])
            samples = stage.rematch(boxes, samples, gt, self.sampler.samples_per_image)
            stage_samples.append(samples)
            logits, deltas = stage(self._pool_samples(features, samples))
            coder = stage.coder
            for name, loss in stage.box_loss(logits, deltas, samples).items():
                losses[f"{name}_{index + 2}"] = loss * stage.loss_weight
        return losses, stage_samples

    def _pool_samples(self, features: list[Tensor], samples: Samples) -> Tensor:
        pooled: Tensor = self.box_roi_pool(features, samples.boxes, samples.image_index)
        return scale_gradient(pooled, 1 / (1 + len(self.cascade))) if len(self.cascade) > 0 else pooled

    def _masks(self, features: list[Tensor], boxes: Tensor, image_index: Tensor, labels: Tensor) -> Tensor:
        pooled = self.mask_roi_pool(features, boxes, image_index)
        total, stages = own_class(self.mask_predictor(self.mask_head(pooled)), labels).sigmoid(), 1
        for stage in self.cascade:
            if stage.mask_layers is not None:
                total, stages = total + own_class(stage.mask_layers(pooled), labels).sigmoid(), stages + 1
        return total if stages == 1 else total / stages

    def _mask_loss(self, logits: Tensor, samples: Samples, targets: list[dict[str, Tensor]]) -> Tensor:
        logits = own_class(logits, samples.gt_labels)
        size = logits.size(1), logits.size(2)
        loss: Tensor = self.mask_loss(
            logits, crop_targets(targets, samples, size, self.aligned_masks, self.binary_mask_targets), samples
        )
        return loss

    def _heatmaps(self, features: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        heatmaps: Tensor = self.keypoint_predictor(
            self.keypoint_head(self.keypoint_roi_pool(features, boxes, image_index))
        )
        return heatmaps
