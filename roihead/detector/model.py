"""The detector: a thin layer of lists and dicts around a path of padded tensors."""

import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..head import RoIHead
from ..head.box.stage import add_losses
from ..head.branches.keypoint import split_keypoint_scores
from ..head.probe import dry_run
from ..head.strides import check_maps
from ..head.targets import ignored_regions, is_padded, pad_targets
from ..head.torchvision_names import DETECTOR, refuse_torchvision_name
from ..ops import paste_masks
from ..structures.training_record import TrainingRecord
from .precomputed_proposals import clip_proposals
from .rescaling import Rescaler
from .transform import Transform

# What `forward` returns when scripted. Eager, it returns one of the two, as torchvision's detectors do.
if TYPE_CHECKING:
    _Result = Any
else:
    _Result = tuple[dict[str, Tensor], list[dict[str, Tensor]]]


class Detector(nn.Module):
    """A two-stage detector with the call, the results and the state dict of torchvision's.

    The backbone gives one [B, C, H, W] map, or a dict of them from the finest to the coarsest.

    Args:
        transform: resizes, normalises and pads the images.
        backbone: computes the feature maps.
        rpn: a `RegionProposals`, or a `GivenProposals` for a model whose proposals are precomputed.
        roi_heads: the second stage.

    Attributes:
        loss_weights: pairs of a loss's name and the factor that the loss is multiplied by.
        advice: the text of a warning that `losses` gives, or "" for no warning. A converter sets it when training here
            does not follow some settings of the model's config.
        map_strides: for a torchvision model, the name and the stride of each map that its backbone gave when it was
            converted. The stride is 0 for a map that the head does not pool. For any other model it is empty.
        trained_on: the images that `roihead train` trained the model on, which an export records. Or None.
        class_thresholds, skeleton: likewise each label's best score threshold, and the pairs of keypoints to join.
        class_names: the name of each label, if `load_model` knew them. An export records them.
    """

    __jit_ignored_attributes__ = ("trained_on", "class_thresholds", "skeleton", "class_names")

    map_strides: dict[str, float]

    def __init__(self, transform: Transform, backbone: nn.Module, rpn: Any, roi_heads: RoIHead) -> None:
        super().__init__()
        self.transform = transform
        self.backbone = backbone
        self.rpn = rpn
        self.roi_heads = roi_heads
        self.rescaler = Rescaler()
        self.loss_weights: tuple[tuple[str, float], ...] = ()
        self.advice = ""
        self.map_strides = {}
        self.trained_on: TrainingRecord | None = None
        self.class_thresholds: list[float] | None = None
        self.skeleton: list[list[int]] | None = None
        self.class_names: list[str] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) is Detector:  # a subclass may give any name a meaning
            refuse_torchvision_name("", name, DETECTOR)
        is_torchvisions = any(base.__module__.startswith("torchvision.") for base in type(value).__mro__)
        if name in ("transform", "rpn", "roi_heads") and is_torchvisions:
            raise ValueError(f"{name} cannot be torchvision's. Set it on the torchvision model before roihead.convert")
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> "Detector":
        """Tells the rescaler which kinds it will meet. `torch.jit.script` calls this."""
        kinds = [*self._output_kinds().values(), *self.roi_heads.target_kinds().values()]
        self.rescaler.prepare_for_script(["values", "boxes", "oriented", *kinds])
        return self

    def forward(self, images: list[Tensor], targets: list[dict[str, Tensor]] | None = None) -> _Result:
        """Returns a dict of losses in training, and a dict of detections for each image otherwise.

        Scripted, it returns (losses, detections), one of them empty.

        Args:
            images: [C, H, W] each, in 0..1, of any sizes.
            targets: for each image, `boxes` [N, 4] in that image's pixels and `labels` [N] and, for those branches,
                `masks` [N, H, W] and `keypoints` [N, K, 3]. `images` and `targets` may also be the two results of
                `pad`. A scripted model takes each of those in a list of one. A model with no RPN needs `proposals`
                [R, 4] in each target, both to train and to detect.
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
        """Returns the losses in either mode. In eval mode they are validation losses, and no statistics change."""
        if not torch.jit.is_scripting():
            if isinstance(targets, dict):  # the results of `pad`
                images = [images]
                targets = [targets]
            if self.advice != "" and not torch.compiler.is_compiling():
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
            batch, image_sizes, targets = self._resize(images, targets, normalise=True)
        gt = pad_targets(targets, batch.device, self.roi_heads.coder.box_width)
        regions = ignored_regions(targets, batch.device)
        features = self._features(batch)
        rpn_losses: dict[str, Tensor] = {}
        if self.rpn.takes_proposals:
            proposals, count = self.rpn.pad(images, image_sizes, targets)
            proposals = clip_proposals(proposals, image_sizes)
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
            max_objects, max_ignored: the number of slots that each image gets for objects, and for `ignore_boxes`. An
                image that needs more slots raises an error.
            size: the batch's height and width. By default the smallest that holds its images.

        Returns:
            The images as `detect` takes them, and the targets of `RoIHead.pad` with their `image_sizes`.
        """
        batch, image_sizes, targets = self._resize(images, targets, normalise=False)
        min_height, min_width = batch.shape[2:]
        height, width = size or (min_height, min_width)
        multiple = self.transform.size_multiple
        if height < min_height or width < min_width or height % multiple != 0 or width % multiple != 0:
            raise ValueError(
                f"the size {height}x{width} must be a multiple of {multiple} each way, and hold the resized images, "
                f"which need {min_height}x{min_width}"
            )
        # `pad` takes (left, right, top, bottom), so this adds columns on the right and rows at the bottom.
        batch = nn.functional.pad(batch, (0, width - min_width, 0, height - min_height))
        padded = self.roi_heads.pad(targets, max_objects, (height, width), max_ignored)
        return batch, padded | {"image_sizes": image_sizes}

    def _resize(
        self, images: list[Tensor], targets: list[dict[str, Tensor]], normalise: bool
    ) -> tuple[Tensor, Tensor, list[dict[str, Tensor]]]:
        """Checks the targets. Returns the padded batch, each image's size within it, and the resized targets."""
        self.roi_heads.check_targets(targets, len(images))
        batch, sizes = self.transform(images, normalise)
        kinds = self.roi_heads.target_kinds()
        resized: list[dict[str, Tensor]] = []
        for index, target in enumerate(targets):
            resized.append(self.rescaler.resize_target(target, kinds, index, _size_of(images[index]), sizes[index]))
        return batch, _as_tensor(sizes, batch.device), resized

    @torch.jit.export
    def detect(self, images: Tensor, image_sizes: Tensor) -> dict[str, Tensor]:
        """Returns RoIHead's padded detections for a resized and padded [B, C, H, W] batch in 0..1.

        This is the method that gets exported.
        """
        features, proposals, count = self.propose(images, image_sizes)
        outputs: dict[str, Tensor] = self.roi_heads(features, proposals, count, image_sizes)
        return outputs

    @torch.jit.export
    def detect_given(self, images: Tensor, proposals: Tensor, count: Tensor, image_sizes: Tensor) -> dict[str, Tensor]:
        """Detects as `detect` does, from `count` [B] precomputed `proposals` [B, R, 4] in the resized images' pixels.

        This is the method that gets exported for a model with no RPN.
        """
        features, proposals, count = self.take_given(images, proposals, count, image_sizes)
        outputs: dict[str, Tensor] = self.roi_heads(features, proposals, count, image_sizes)
        return outputs

    def take_given(
        self, images: Tensor, proposals: Tensor, count: Tensor, image_sizes: Tensor
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Runs the first half of `detect_given`. Returns the features, the clipped proposals and their count."""
        features = self._features(self.transform.normalise_batch(images, image_sizes))
        return features, clip_proposals(proposals, image_sizes), count

    def propose(self, images: Tensor, image_sizes: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """Runs the first half of `detect`. Returns the features, the proposals and their count."""
        features = self._features(self.transform.normalise_batch(images, image_sizes))
        # The proposals op reads only the shape of `images`, so an engine need not copy the normalised batch for it.
        proposals, count, _ = self.rpn(images, image_sizes, features)
        return features, proposals, count

    def check_parts(self) -> None:
        """Raises if a part has been changed in a way that the model would not follow. It runs the backbone."""
        self.roi_heads.check_parts()
        if self.map_strides:
            batch = self.transform.blank_batch()
            maps = dry_run(self.backbone, batch)
            check_maps({"0": maps} if isinstance(maps, Tensor) else maps, batch.size(2), self.map_strides)

    def _features(self, batch: Tensor) -> list[Tensor]:
        features = self.backbone(batch)
        maps = {"0": features} if isinstance(features, Tensor) else features
        if torch.jit.is_scripting() or not torch.compiler.is_compiling():
            check_maps(maps, batch.size(2), self.map_strides)
        return list(maps.values())

    def _detect_each(self, images: list[Tensor], targets: list[dict[str, Tensor]] | None) -> list[dict[str, Tensor]]:
        """Returns the detections of each image, without padding."""
        batch, sizes = self.transform(images, normalise=False)
        image_sizes = _as_tensor(sizes, batch.device)
        if self.rpn.takes_proposals:
            proposals, proposal_count = self.rpn.pad(images, image_sizes, targets)
            outputs = self.detect_given(batch, proposals, proposal_count, image_sizes)
        else:
            outputs = self.detect(batch, image_sizes)
        counts: list[int] = outputs["count"].long().tolist()
        # torchvision's results have neither the count nor `source`, the index of each detection's proposal.
        outputs = _without(outputs, ["count", "source"])
        detections: list[dict[str, Tensor]] = []
        for index, count in enumerate(counts):
            image_outputs = {name: values[index, :count] for name, values in outputs.items()}
            detections.append(self._postprocess(image_outputs, sizes[index], _size_of(images[index])))
        return detections

    def _output_kinds(self) -> dict[str, str]:
        """Returns the kind of each of the head's outputs, by name.

        "masks" and "keypoints" are always listed, since a head that overrides `detect` may return them undeclared.
        """
        kinds = {"masks": "masks", "keypoints": "points"}
        kinds.update(self.roi_heads.output_kinds)
        return kinds

    def _postprocess(
        self, outputs: dict[str, Tensor], resized_size: tuple[int, int], original_size: tuple[int, int]
    ) -> dict[str, Tensor]:
        """Returns one image's detections in its original pixels, and in torchvision's form."""
        kinds = self._output_kinds()
        boxes = self.rescaler.rescale(outputs["boxes"], kinds["boxes"], resized_size, original_size)
        result = {"boxes": boxes, "labels": outputs["labels"].long()}
        for name, values in _without(outputs, ["boxes", "labels"]).items():
            kind = kinds.get(name, "values")
            if self.rescaler.is_mask(kind):
                aligned = self.roi_heads.aligned_masks
                result[name] = paste_masks(values.detach(), boxes.detach(), original_size, aligned=aligned)[:, None]
            else:
                result[name] = self.rescaler.rescale(values, kind, resized_size, original_size)
        if "keypoints" in result:
            keypoints, keypoint_scores = split_keypoint_scores(result["keypoints"], result.get("keypoints_visible"))
            result["keypoints"] = keypoints
            result["keypoints_scores"] = keypoint_scores
        return result


def head_of(model: Detector | RoIHead) -> RoIHead:
    """Returns a detector's head, or the model itself if it is a bare head."""
    return model.roi_heads if isinstance(model, Detector) else model


def _without(tensors: dict[str, Tensor], names: list[str]) -> dict[str, Tensor]:
    """Returns a new dict without these names, since `pop` fails in TorchScript's optimised graphs."""
    rest: dict[str, Tensor] = {}
    for name, value in tensors.items():
        if name not in names:
            rest[name] = value
    return rest


def _size_of(image: Tensor) -> tuple[int, int]:
    return image.size(1), image.size(2)


def _as_tensor(sizes: list[tuple[int, int]], device: torch.device) -> Tensor:
    return torch.tensor([[size[0], size[1]] for size in sizes], dtype=torch.int32, device=device)
