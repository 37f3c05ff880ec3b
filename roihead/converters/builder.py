"""Makes the detector of a description, with random weights, and says what its library calls them."""

import functools
import re
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..detector import Detector, RegionProposals
from ..detector.necks import WithNecks
from ..detector.precomputed_proposals import GivenProposals
from ..head import CascadeStage, KeypointPredictor, MaskPredictor, RoIHead
from ..head.branches.hybrid import MaskChain
from ..head.layers import PLAIN, ConvBlock
from .description import Description, Head, Masks, Proposer, Rename


def build(description: Description) -> Detector:
    backbone, proposer, head = (
        WithNecks(description.backbone(), description.necks),
        description.proposer,
        description.head,
    )
    if len(head.strides) > len(backbone.channels):
        raise ValueError(f"the head pools {len(head.strides)} maps, but the backbone gives {len(backbone.channels)}")
    proposes_oriented = not isinstance(proposer, int) and "coder" in proposer.options
    if proposes_oriented != (head.stages[0].coder is not None) or (proposes_oriented and head.stages[1:]):
        raise ValueError("oriented boxes need both an oriented RPN and an oriented head of one stage")
    rpn: Any = GivenProposals(proposer) if isinstance(proposer, int) else _rpn(proposer, backbone.channels)
    detector = Detector(description.transform, backbone, rpn, _head(head, backbone.channels[head.level]))
    weights = description.loss_weights | head.loss_weights
    detector.loss_weights = tuple((name, float(weight)) for name, weight in weights.items() if weight != 1)
    if description.unfollowed:
        detector.advice = f"training does not follow these settings of the config: {', '.join(description.unfollowed)}"
    return detector


def stored_keys(detector: Detector, renames: Sequence[Rename]) -> dict[str, str]:
    """The library's key for each of ours.

    The renames get a shared layer's first path, with a block's layers named conv and bn, and gn for a GroupNorm's bn.
    """
    paths = {module: path for path, module in detector.named_modules()}
    for block in (module for module in paths if isinstance(module, ConvBlock)):
        paths |= {layer: f"{paths[block]}.{'conv' if isinstance(layer, nn.Conv2d) else 'bn'}" for layer in block}
    keys = {}
    for key in detector.state_dict():
        path, _, tensor = key.rpartition(".")
        path = paths[layer := detector.get_submodule(path)].replace("_head.own", "_head")
        path = re.sub(r"\bbn(\d*)$", r"gn\1", path) if isinstance(layer, nn.GroupNorm) else path
        keys[key] = renamed(f"{path}.{tensor}", renames)
    return keys


def renamed(key: str, renames: Sequence[Rename]) -> str:
    for pattern, replacement in renames:
        key = re.sub(pattern, replacement, key)
    return key


class _ProposalLayers(nn.Module):
    def __init__(self, widths: Sequence[int], anchors: int, deltas: int) -> None:
        super().__init__()
        self.convs = PLAIN.blocks(widths[0], widths[1:])
        self.objectness = nn.Conv2d(widths[-1], anchors, 1)
        self.deltas = nn.Conv2d(widths[-1], deltas * anchors, 1)

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        hidden = [self.convs(level) for level in features]
        return [self.objectness(level) for level in hidden], [self.deltas(level) for level in hidden]


def _rpn(proposer: Proposer, channels: Sequence[int]) -> RegionProposals:
    if max(proposer.levels) >= len(channels):
        raise ValueError(f"the RPN has anchors for {len(proposer.levels)} maps, but the backbone gives {len(channels)}")
    widths = [channels[proposer.levels[0]]]
    for width in proposer.widths:
        widths.append(width if width > 0 else widths[-1])
    layers = _ProposalLayers(widths, len(proposer.cell_anchors[0]), getattr(proposer.options.get("coder"), "width", 4))
    return RegionProposals(layers, proposer.cell_anchors, levels=proposer.levels, **proposer.options)


def _mask_layers(masks: Masks, channels: int, votes: bool = True) -> tuple[nn.Module, Any]:
    if masks.is_residual:
        layers = masks.style.residual_blocks(channels, len(masks.widths))
    else:
        layers = masks.style.blocks(channels, masks.widths, masks.size)
    predictor = MaskPredictor([channels, *masks.widths][-1], masks.count, masks.last_width)
    if masks.logits:
        predictor[2] = masks.logits(masks.last_width, masks.count)
    return layers, predictor if votes else None


def _head(head: Head, channels: int) -> RoIHead:
    shared = head.shared and head.shared(channels)
    width, first, box_pool = shared.channels if shared else channels, head.stages[0], head.box_pool(channels)

    def after_shared(layers: nn.Module) -> nn.Module:
        return nn.Sequential(OrderedDict(shared=shared, own=layers)) if shared else layers

    box_heads = [stage.layers(width) for stage in head.stages]
    predictors = [stage.predictor(own.out_features) for stage, own in zip(head.stages, box_heads, strict=True)]
    parts: dict[str, Any] = {"branches": {name: branch(channels) for name, branch in head.branches.items()}}
    if head.mask_pool:
        if chain := head.mask_chain:
            links = [functools.partial(_mask_layers, x, votes=head.chain_votes or x is chain[-1]) for x in chain]
            layers, predictor = MaskChain(width, links, chain[0].style), nn.Identity()
        else:
            assert first.masks is not None
            layers, predictor = _mask_layers(first.masks, width)  # type: ignore[assignment]
        pool = head.mask_pool(channels)
        pool = head.mask_relay(pool, box_pool, box_heads[-1]) if head.mask_relay else pool
        parts |= {"mask_pool": pool, "mask_head": after_shared(layers), "mask_predictor": predictor}
    if head.keypoints:
        pool, widths, count = head.keypoints
        parts |= {"keypoint_pool": pool(channels), "keypoint_head": PLAIN.blocks(channels, widths)}
        parts |= {"keypoint_predictor": KeypointPredictor(widths[-1], count)}
    cascade = [
        CascadeStage(
            box_heads[index],
            predictors[index],
            stage.iou,
            stage.preset.coder_weights,
            loss_weight=stage.weight,
            mask_layers=nn.Sequential(*_mask_layers(stage.masks, width)) if stage.masks else None,
            preset=stage.preset,
            classifier=stage.classifier,
            regression_loss=stage.regression_loss,
        )
        for index, stage in list(enumerate(head.stages))[1:]
    ]
    built = RoIHead(
        channels,
        head.classes + 1,
        head.strides,
        box_pool=box_pool,
        box_head=after_shared(box_heads[0]),
        box_predictor=predictors[0],
        cascade=cascade,
        preset=first.preset,
        coder=first.coder,
        classifier=first.classifier,
        regression_loss=first.regression_loss,
        **parts,
        **head.options,
    )
    built.mask_threshold = head.mask_threshold
    return built
