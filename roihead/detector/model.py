"""The detector: a thin layer of lists and dicts around a path of padded tensors."""

import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..head import RoIHead
from ..head.box.stage import add_losses
from ..head.targets import ignored_regions, is_padded, pad_targets
from ..ops import paste_masks
from .precomputed_proposals import clipped
from .transform import Transform, rescale, resize_target

# What `forward` returns when scripted. Eager, it returns one of the two, as torchvision's detectors do.
if TYPE_CHECKING:
    _Result = Any
else:
    _Result = tuple[dict[str, Tensor], list[dict[str, Tensor]]]


class Detector(nn.Module):
    """A two-stage detector with the call, the results and the state dict of torchvision's.

    The backbone gives one [B, C, H, W] map, or a dict of them from the finest to the coarsest.

    Attributes:
        loss_weights: pairs of a loss's name and the factor that it gets.
        advice: a warning that training gives.
    """

    def __init__(self, transform: Transform, backbone: nn.Module, rpn: Any, roi_heads: RoIHead) -> None:
        super().__init__()
        self.transform = transform
        self.backbone = backbone
        self.rpn = rpn
        self.roi_heads = roi_heads
        self.loss_weights: tuple[tuple[str, float], ...] = ()
        self.advice = ""

    def forward(self, images: list[Tensor], targets: list[dict[str, Tensor]] | None = None) -> _Result:
        """Returns a dict of losses in training, and a dict of detections for each image otherwise.

        Scripted, it returns (losses, detections), one of them empty.

        Args:
            images: [C, H, W] each, in 0..1, of any sizes.
            targets: for each image, `boxes` [N, 4] in its own pixels and `labels` [N] and, for those branches,
                `masks` [N, H, W] and `keypoints` [N, K, 3]. Or both arguments are what `pad` makes of them, which a
                script takes in lists of one. A model with no RPN needs their `proposals` [R, 4], to detect too.
        """
        losses: dict[str, Tensor] = {}
        detections: list[dict[str, Tensor]] = []
        if not self.training:
            detections = self._detect_each(images, targets)
        elif targets is None:
            raise ValueError("training needs targets. To detect, call eval() first")
        else:
            losses = self.losses(images, targets)
        if torch.jit.is_scripting():
            return losses, detections
        else:
            return losses if self.training else detections

    @torch.jit.export
    def losses(self, images: list[Tensor], targets: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """The losses in either mode. In eval mode they are validation losses, and no statistics are updated."""
        if not torch.jit.is_scripting():
            if isinstance(targets, dict):
                images, targets = [images], [targets]
            if self.advice and not torch.compiler.is_compiling():
                warnings.warn(self.advice, stacklevel=2)
        elif self.advice != "":
            warnings.warn(self.advice, stacklevel=2)
        padded = is_padded(targets)
        if padded:
            if len(images) != 1 or images[0].dim() != 4 or "image_sizes" not in targets[0]:
                raise ValueError("padded targets need their 'image_sizes', and the images as one [B, C, H, W] batch")
            self.roi_heads.check_targets(targets, images[0].size(0))
            image_sizes = targets[0]["image_sizes"]
            batch = self.transform.normalise_batch(images[0], image_sizes)
        else:
            batch, image_sizes, targets = self._resize(images, targets, True)
        gt, regions = (
            pad_targets(targets, batch.device, self.roi_heads.coder.box_width),
            ignored_regions(targets, batch.device),
        )
        features = self._features(batch)
        rpn_losses: dict[str, Tensor] = {}
        if hasattr(self.rpn, "is_given"):
            proposals, count = self.rpn.pad(images, image_sizes, targets)
            proposals = clipped(proposals, image_sizes)
        else:
            proposals, count, rpn_losses = self.rpn(batch, image_sizes, features, gt, regions, padded)
        losses: dict[str, Tensor] = self.roi_heads(features, proposals, count, image_sizes, targets)
        add_losses(losses, rpn_losses, "the RPN")
        for name, weight in self.loss_weights:
            if name in losses:
                losses[name] = losses[name] * weight
        return losses

    def pad(
        self,
        images: list[Tensor],
        targets: list[dict[str, Tensor]],
        max_objects: int = 100,
        size: tuple[int, int] | None = None,
        max_ignored: int = 0,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Checks, resizes and pads a batch to fixed shapes, on which a training step needs no sync.

        Args:
            max_objects, max_ignored: the slots of an image, for objects and for `ignore_boxes`. More is an error.
            size: the batch's height and width. By default the least that holds its images.

        Returns:
            The images as `detect` takes them, and the targets of `RoIHead.pad` with their `image_sizes`.
        """
        batch, image_sizes, targets = self._resize(images, targets, False)
        least, multiple = batch.shape[2:], self.transform.size_multiple
        height, width = size or least
        if height < least[0] or width < least[1] or height % multiple or width % multiple:
            raise ValueError(
                f"the size {height}x{width} must be a multiple of {multiple} each way, and hold the resized images, "
                f"which need {least[0]}x{least[1]}"
            )
        batch = nn.functional.pad(batch, (0, width - least[1], 0, height - least[0]))
        padded = self.roi_heads.pad(targets, max_objects, (height, width), max_ignored)
        return batch, padded | {"image_sizes": image_sizes}

    def _resize(
        self, images: list[Tensor], targets: list[dict[str, Tensor]], normalise: bool
    ) -> tuple[Tensor, Tensor, list[dict[str, Tensor]]]:
        self.roi_heads.check_targets(targets, len(images))
        batch, sizes = self.transform(images, normalise)
        kinds = self.roi_heads.target_kinds()
        resized = [resize_target(target, kinds, i, _size_of(images[i]), sizes[i]) for i, target in enumerate(targets)]
        return batch, _as_tensor(sizes, batch.device), resized

    @torch.jit.export
    def detect(self, images: Tensor, image_sizes: Tensor) -> dict[str, Tensor]:
        """What gets exported: from a resized and padded [B, C, H, W] batch in 0..1 to RoIHead's padded detections."""
        features, proposals, count = self.propose(images, image_sizes)
        found: dict[str, Tensor] = self.roi_heads(features, proposals, count, image_sizes)
        return found

    @torch.jit.export
    def detect_given(self, images: Tensor, proposals: Tensor, count: Tensor, image_sizes: Tensor) -> dict[str, Tensor]:
        """`detect` from `count` [B] precomputed `proposals` [B, R, 4], in the resized images' pixels."""
        features, proposals, count = self.take_given(images, proposals, count, image_sizes)
        found: dict[str, Tensor] = self.roi_heads(features, proposals, count, image_sizes)
        return found

    def take_given(
        self, images: Tensor, proposals: Tensor, count: Tensor, image_sizes: Tensor
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """The first half of `detect_given`."""
        features = self._features(self.transform.normalise_batch(images, image_sizes))
        return features, clipped(proposals, image_sizes), count

    def propose(self, images: Tensor, image_sizes: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """The first half of `detect`: the head's features, proposals and their count."""
        features = self._features(self.transform.normalise_batch(images, image_sizes))
        # The proposals op reads only the shape of `images`, so an engine need not copy the normalised batch for it.
        proposals, count, _ = self.rpn(images, image_sizes, features)
        return features, proposals, count

    def _features(self, batch: Tensor) -> list[Tensor]:
        features = self.backbone(batch)
        if isinstance(features, Tensor):
            return [features]
        else:
            return list(features.values())

    def _detect_each(self, images: list[Tensor], targets: list[dict[str, Tensor]] | None) -> list[dict[str, Tensor]]:
        batch, sizes = self.transform(images, normalise=False)
        image_sizes = _as_tensor(sizes, batch.device)
        if hasattr(self.rpn, "is_given"):
            proposals, given = self.rpn.pad(images, image_sizes, targets)
            found = self.detect_given(batch, proposals, given, image_sizes)
        else:
            found = self.detect(batch, image_sizes)
        counts: list[int] = found["count"].long().tolist()
        detections: list[dict[str, Tensor]] = []
        for i, count in enumerate(counts):
            own = {name: value[i, :count] for name, value in _without(found, ["count", "source"]).items()}
            detections.append(self._finish(own, sizes[i], _size_of(images[i])))
        return detections

    def _finish(self, found: dict[str, Tensor], size: tuple[int, int], original: tuple[int, int]) -> dict[str, Tensor]:
        """One image's detections in its own pixels, and in torchvision's form."""
        kinds = self.roi_heads.output_kinds.copy()
        result = {"boxes": rescale(found["boxes"], kinds["boxes"], size, original), "labels": found["labels"].long()}
        boxes = result["boxes"].detach()
        kinds.update({"masks": "masks", "keypoints": "points"})  # which an override may add
        for name, values in _without(found, ["boxes", "labels"]).items():
            kind = kinds.get(name, "values")
            if kind == "masks":
                values = paste_masks(values.detach(), boxes, original, aligned=self.roi_heads.aligned_masks)[:, None]
            result[name] = rescale(values, kind, size, original) if kind in ["boxes", "points"] else values
        if "keypoints" in result:  # torchvision has their scores apart
            points, scores = result["keypoints"][:, :, :2], result["keypoints"][:, :, 2]
            result["keypoints"] = torch.cat([points, torch.ones_like(scores)[:, :, None]], dim=2)
            result["keypoints_scores"] = scores
        return result


def head_of(model: Detector | RoIHead) -> RoIHead:
    return model.roi_heads if isinstance(model, Detector) else model


def _without(tensors: dict[str, Tensor], names: list[str]) -> dict[str, Tensor]:
    """A new dict, since `pop` fails in TorchScript's optimised graphs."""
    rest: dict[str, Tensor] = {}
    for name, value in tensors.items():
        if name not in names:
            rest[name] = value
    return rest


def _size_of(image: Tensor) -> tuple[int, int]:
    return image.size(1), image.size(2)


def _as_tensor(sizes: list[tuple[int, int]], device: torch.device) -> Tensor:
    return torch.tensor([[size[0], size[1]] for size in sizes], dtype=torch.int32, device=device)
