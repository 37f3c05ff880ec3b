"""The detector: a thin layer of lists and dicts around a path of padded tensors."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..head import RoIHead
from ..head.targets import pad_targets
from ..ops import paste_masks
from .rpn import RegionProposals
from .transform import Transform, rescale, resize_target

# What `forward` returns when scripted. Eager, it returns one of the two, as torchvision's detectors do.
if TYPE_CHECKING:
    _Result = Any
else:
    _Result = tuple[dict[str, Tensor], list[dict[str, Tensor]]]


class Detector(nn.Module):
    """A two-stage detector with the call, the results and the state dict of torchvision's.

    The backbone gives one [B, C, H, W] map, or a dict of them from the finest to the coarsest.
    """

    def __init__(self, transform: Transform, backbone: nn.Module, rpn: RegionProposals, roi_heads: RoIHead) -> None:
        super().__init__()
        self.transform = transform
        self.backbone = backbone
        self.rpn = rpn
        self.roi_heads = roi_heads

    def forward(self, images: list[Tensor], targets: list[dict[str, Tensor]] | None = None) -> _Result:
        """Returns a dict of losses in training, and a dict of detections for each image otherwise.

        Scripted, it returns (losses, detections), one of them empty.

        Args:
            images: [C, H, W] each, in 0..1, of any sizes.
            targets: for each image, `boxes` [N, 4] in its own pixels and `labels` [N] and, for those branches,
                `masks` [N, H, W] and `keypoints` [N, K, 3].
        """
        losses: dict[str, Tensor] = {}
        detections: list[dict[str, Tensor]] = []
        if not self.training:
            detections = self._detect_each(images)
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
        self.roi_heads.check_targets(targets, len(images))
        batch, sizes = self.transform(images)
        resized = [
            resize_target(self._used(target), i, _size_of(images[i]), sizes[i]) for i, target in enumerate(targets)
        ]
        gt, image_sizes = pad_targets(resized, batch.device), _as_tensor(sizes, batch.device)
        features = self._features(batch)
        proposals, count, rpn_losses = self.rpn(batch, image_sizes, features, gt)
        losses = self.roi_heads.losses(features, proposals, count, image_sizes, gt, resized)
        losses.update(rpn_losses)
        return losses

    @torch.jit.export
    def detect(self, images: Tensor, image_sizes: Tensor) -> dict[str, Tensor]:
        """What gets exported: from a resized and padded [B, C, H, W] batch in 0..1 to RoIHead's padded detections."""
        features, proposals, count = self.propose(images, image_sizes)
        found: dict[str, Tensor] = self.roi_heads(features, proposals, count, image_sizes)
        return found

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

    def _detect_each(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        batch, sizes = self.transform(images, normalise=False)
        found = self.detect(batch, _as_tensor(sizes, batch.device))
        counts: list[int] = found["count"].long().tolist()
        detections: list[dict[str, Tensor]] = []
        for i, count in enumerate(counts):
            own = {name: value[i, :count] for name, value in _without(found, ["count", "source"]).items()}
            detections.append(self._finish(own, sizes[i], _size_of(images[i])))
        return detections

    def _finish(self, found: dict[str, Tensor], size: tuple[int, int], original: tuple[int, int]) -> dict[str, Tensor]:
        """One image's detections in its own pixels, and in torchvision's form."""
        boxes = rescale(found["boxes"], size, original)
        result = {"boxes": boxes, "labels": found["labels"].long()}
        result.update(_without(found, ["boxes", "labels"]))
        if "masks" in found:
            pasted = paste_masks(
                found["masks"].detach(), boxes.detach(), original, aligned=self.roi_heads.aligned_masks
            )
            result["masks"] = pasted[:, None]
        if "keypoints" in found:
            points, scores = rescale(found["keypoints"][:, :, :2], size, original), found["keypoints"][:, :, 2]
            result["keypoints"] = torch.cat([points, torch.ones_like(scores)[:, :, None]], dim=2)
            result["keypoints_scores"] = scores
        return result

    def _used(self, target: dict[str, Tensor]) -> dict[str, Tensor]:
        """Without the masks and keypoints that no branch wants, which would be resized for nothing."""
        unused: list[str] = []
        if self.roi_heads.mask_head is None:
            unused.append("masks")
        if self.roi_heads.keypoint_head is None:
            unused.append("keypoints")
        return _without(target, unused)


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
