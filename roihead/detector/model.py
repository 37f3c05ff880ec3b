"""The detector: a thin layer of lists and dicts around a path of padded tensors."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..head import RoIHead
from ..head.targets import pad_targets
from .rpn import RegionProposals
from .transform import Transform, rescale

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
            targets: for each image, `boxes` [N, 4] in its own pixels and `labels` [N].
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
        resized = [_resize_target(target, _size_of(images[i]), sizes[i]) for i, target in enumerate(targets)]
        gt = pad_targets(resized, batch.device)
        features = self._features(batch)
        proposals, count, rpn_losses = self.rpn(batch, _as_tensor(sizes, batch.device), features, gt)
        losses = self.roi_heads.losses(features, proposals, count, gt)
        losses.update(rpn_losses)
        return losses

    @torch.jit.export
    def detect(self, images: Tensor, image_sizes: Tensor) -> dict[str, Tensor]:
        """What gets exported: from a resized and padded [B, C, H, W] batch in 0..1 to RoIHead's padded detections."""
        return self._detect(self.transform.normalise_batch(images, image_sizes), images, image_sizes)

    def _features(self, batch: Tensor) -> list[Tensor]:
        features = self.backbone(batch)
        if isinstance(features, Tensor):
            return [features]
        else:
            return list(features.values())

    def _detect(self, batch: Tensor, padded_like: Tensor, image_sizes: Tensor) -> dict[str, Tensor]:
        features = self._features(batch)
        proposals, count, _ = self.rpn(padded_like, image_sizes, features)
        return self.roi_heads.detect(features, proposals, count, image_sizes)

    def _detect_each(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        batch, sizes = self.transform(images)
        found = self._detect(batch, batch, _as_tensor(sizes, batch.device))
        counts: list[int] = found["count"].long().tolist()
        return [
            {
                "boxes": rescale(found["boxes"][i, :count], sizes[i], _size_of(images[i])),
                "labels": found["labels"][i, :count].long(),
                "scores": found["scores"][i, :count],
            }
            for i, count in enumerate(counts)
        ]


def _size_of(image: Tensor) -> tuple[int, int]:
    return image.size(1), image.size(2)


def _as_tensor(sizes: list[tuple[int, int]], device: torch.device) -> Tensor:
    return torch.tensor([[size[0], size[1]] for size in sizes], dtype=torch.int32, device=device)


def _resize_target(target: dict[str, Tensor], source: tuple[int, int], size: tuple[int, int]) -> dict[str, Tensor]:
    resized = target.copy()
    resized["boxes"] = rescale(target["boxes"].reshape(-1, 4), source, size)
    return resized
