"""Finds the cheapest variant of a detector that keeps its APs on a data set.

Proposals come first, since every later trial costs in proportion to them. Each other step is a ladder of ever cheaper
changes. The search always tries the rung that saves most, and leaves a ladder at its first rung that loses too much.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from roihead.detector import Detector
from roihead.ops import PyramidRoIAlign
from roihead.structures.annotation import IOU_TYPES
from roihead.structures.dataset import list_some
from roihead.structures.metadata import Tuning

from . import low_rank, variants
from .arithmetic import count_flops, model_inputs
from .data import TuningData
from .scoring import Budget, Scorer
from .variants import Change

_ROOM = 2  # the proposals suffice for views with this many times the objects of the data set's fullest
_MIN_PROPOSALS_PER_OBJECT = 2
_MIN_PROPOSALS = 16
_PROPOSAL_GROWTH = 1.5
_MIN_SAVING = 0.03  # of the remaining arithmetic. A change that saves less is not worth any AP
_MIN_LAYER_SHARE = 0.02  # of its head's arithmetic. Smaller layers, such as predictors, stay whole
_LAYER_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32)  # the rungs of a head, as the share of its arithmetic that stays
_TEXT_WIDTH = 44
_GIGA = 1e9


class Tuned(NamedTuple):
    model: Detector
    record: Tuning  # its `ap` is that of the model in torch


@torch.no_grad()
def tune_detector(model: Detector, data: TuningData, max_drop: float, report: Callable[[str], None]) -> Tuned:
    """Returns the tuned model, and reports each trial as a line.

    Args:
        model: a result of `copy_for_inference`, which the tuned model shares its tensors with.
    """
    report(f"Tuning on {len(data.validation):,} validation images of {data.source}, within {max_drop:g} of AP")
    search = _Search(model.requires_grad_(False), data, max_drop, report)
    untuned_flops = search.flops.total()
    max_objects = search.choose_proposals()
    search.climb()
    changes = [change.text for change in search.changes.values()]
    if changes:
        report(f"Kept: {'; '.join(changes)}. That leaves {search.flops.total() / untuned_flops:.1%} of the arithmetic")
        if unjudged := data.unjudged_classes():
            warnings.warn(
                f"the labels have no objects of {list_some(unjudged)}, so the tuned file may find those far worse",
                stacklevel=2,
            )
    else:
        report("Nothing can be dropped, so the model stays as it is")
    record = Tuning(
        max_drop=float(max_drop),
        images=len(data.validation),
        changes=changes,
        source_proposals=int(model.rpn.max_proposals[1]),
        max_objects=max_objects,
        source_ap=search.budget.untuned.ap(),
        ap=search.metrics.ap(),
    )
    return Tuned(variants.make_variant(model, search.changes.values()), record)


def describe_ap(ap: dict[str, float], before: dict[str, float] | None = None) -> str:
    """Returns words such as "box AP 0.5791 (-0.0019)"."""
    words = []
    for iou_type, value in ap.items():
        difference = "" if before is None else f" ({value - before[iou_type]:+.4f})"
        words.append(f"{IOU_TYPES[iou_type]} AP {value:.4f}{difference}")
    return ", ".join(words)


class _Search:
    """The best variant so far.

    Attributes:
        changes: what makes that variant, by the name of each step.
        metrics, flops: its score, and its arithmetic for a typical view.
    """

    def __init__(self, model: Detector, data: TuningData, max_drop: float, report: Callable[[str], None]) -> None:
        self._model = model
        self._data = data
        self._report = report
        self._score = Scorer(model, data)
        self.changes: dict[str, Change] = {}
        self.metrics = self._score(model)
        self.budget = Budget(self.metrics, max_drop)
        self._view = data.typical_view()
        self.flops = count_flops(model, self._view)
        self._report_row("untuned", self.flops, describe_ap(self.metrics.ap()))

    def choose_proposals(self) -> int | None:
        """Finds how few proposals validation needs, and keeps that many with room for fuller views.

        Returns:
            The number of objects in a view that there is room for, or None if the proposals stay.
        """
        data = self._data
        fullest_judged = data.max_objects(data.validation)
        max_objects = _ROOM * max(fullest_judged, data.max_objects(data.others))
        needed = max(_MIN_PROPOSALS_PER_OBJECT * fullest_judged, _MIN_PROPOSALS)
        limit = self._model.rpn.max_proposals[1]
        while (count := math.ceil(needed * max_objects / fullest_judged)) < (1 - _MIN_SAVING) * limit:
            change = variants.fewer_proposals(self._model, needed)._replace(text=f"{needed:,} proposals, with no room")
            is_enough = self._try("proposals", change, keeps=False)
            if is_enough and self._try("proposals", variants.fewer_proposals(self._model, count)):
                self._report(f"  that leaves room for {max_objects:,} objects in {self._view_name()}")
                return max_objects
            needed = math.ceil(_PROPOSAL_GROWTH * needed)
        self._skip("fewer proposals", f"{limit:,} are not too many, with room for {max_objects:,} objects")
        return None

    def climb(self) -> None:
        """Takes the other steps, the largest saving first."""
        parts = variants.judged_parts(self._model.roi_heads, self.budget.judged)
        for iou_type, output in (("segm", "masks"), ("keypoints", "keypoints")):
            if output in self._model.roi_heads.output_names and iou_type not in parts:
                self._skip(f"the {IOU_TYPES[iou_type]} head", f"too few {output} are labelled and found to judge it by")
        poolers = [module for part in parts.values() for module in part if type(module) is PyramidRoIAlign]
        ladders = {"the RPN's levels": self._rpn_ladder(), "RoIAlign's levels": self._pooler_ladder(poolers)}
        ladders |= self._rank_ladders(parts)
        rungs = {step: next(ladder, None) for step, ladder in ladders.items()}
        while offers := self._offers(rungs):
            step = min(offers, key=lambda step: offers[step].total())
            if offers[step].total() > (1 - _MIN_SAVING) * self.flops.total():
                break
            change = rungs[step]
            assert change is not None
            rungs[step] = next(ladders[step], None) if self._try(step, change, flops=offers[step]) else None
        for step in [step for step in offers if step not in self.changes]:
            self._skip(step, f"it would save under {_MIN_SAVING:.0%} of the arithmetic")

    def _offers(self, rungs: dict[str, Change | None]) -> dict[str, Counter[nn.Module]]:
        """Returns the arithmetic with each step's next rung. A step that the model cannot run loses its rung."""
        offers = {}
        for step, change in rungs.items():
            if change is None:
                continue
            try:
                offers[step] = count_flops(self._variant(step, change), self._view)
            except AttributeError as error:  # a custom module reads the weights of a layer that was replaced
                self._skip(step, f"the model's own code does not allow it: {error}")
                rungs[step] = None
        return offers

    def _rpn_ladder(self) -> Iterator[Change]:
        features, _, _ = self._model.propose(*model_inputs(self._model, self._view))
        levels = variants.rpn_levels(self._model, features)
        del features
        if not levels:
            self._skip("the RPN's levels", "it has only one, or layers that need them all")
        for skipped in range(1, len(levels)):
            if not self._judges_sides_below(variants.smallest_anchor(self._model, levels, skipped), "the RPN's levels"):
                return
            yield variants.fewer_rpn_levels(levels, skipped)

    def _pooler_ladder(self, poolers: list[PyramidRoIAlign]) -> Iterator[Change]:
        poolers = [pooler for pooler in poolers if pooler.level_areas]
        if not poolers:
            self._skip("RoIAlign's levels", "it has only one, or is not our RoIAlign")
            return
        for skipped in range(1, min(len(pooler.level_areas) for pooler in poolers) + 1):
            side = math.sqrt(max(pooler.level_areas[skipped - 1] for pooler in poolers))
            if not self._judges_sides_below(side, "RoIAlign's levels"):
                return
            yield variants.fewer_pooled_levels(self._model, poolers, skipped)

    def _judges_sides_below(self, side: float, step: str) -> bool:
        """Tells whether validation would show the loss of a level that serves the objects up to this side."""
        if self._data.unjudged_side() < side:
            self._skip(step, "the other splits have smaller objects than validation, and those may need the next one")
            return False
        return True

    def _rank_ladders(self, parts: dict[str, list[nn.Module]]) -> dict[str, Iterator[Change]]:
        """Returns a ladder for each head that has layers worth factorising."""
        current = variants.make_variant(self._model, self.changes.values())
        flops = count_flops(current, self._view)
        copies = dict(zip(self._model.modules(), current.modules(), strict=True))
        layers_by_head: dict[str, list[Any]] = {}
        for iou_type, modules in parts.items():
            name = f"{IOU_TYPES[iou_type]} head"
            min_flops = _MIN_LAYER_SHARE * sum(flops[copies[module]] for module in modules)
            layers: list[Any] = [module for module in modules if low_rank.can_factorise(module)]
            layers = [layer for layer in layers if flops[copies[layer]] > min_flops and low_rank.rank_for(layer, 0)]
            if layers:
                layers_by_head[name] = layers
            else:
                self._skip(f"the {name}", "it has no plain layer that is wide enough to factorise")
        if not layers_by_head:
            return {}
        observed: Any = {layer: copies[layer] for layers in layers_by_head.values() for layer in layers}
        responses = low_rank.measure_responses(current, list(observed.values()), self._data.example_views())
        return {
            f"the {name}": self._rank_ladder(name, {layer: responses[observed[layer]] for layer in layers})
            for name, layers in layers_by_head.items()
        }

    def _rank_ladder(self, head: str, responses: dict[low_rank.Layer, low_rank.Responses]) -> Iterator[Change]:
        last_ranks: dict[low_rank.Layer, int] = {}
        for share in _LAYER_SHARES:
            ranks = {layer: rank for layer in responses if (rank := low_rank.rank_for(layer, share))}
            if ranks != last_ranks:
                factorised = {layer: responses[layer].factorise(rank) for layer, rank in ranks.items()}
                yield variants.thinner_layers(self._model, head, factorised)
            last_ranks = ranks

    def _variant(self, step: str, change: Change) -> Detector:
        return variants.make_variant(self._model, (self.changes | {step: change}).values())

    def _try(self, step: str, change: Change, keeps: bool = True, flops: Counter[nn.Module] | None = None) -> bool:
        """Scores the best variant with this change, and returns whether it is within the budget."""
        variant = self._variant(step, change)
        flops = flops or count_flops(variant, self._view)
        metrics = self._score(variant)
        excess = self.budget.excess(metrics)
        verdict = "kept" if keeps else "enough"
        if excess:
            verdict = f"no, {excess}"
        self._report_row(change.text, flops, f"{describe_ap(metrics.ap(), self.metrics.ap())}: {verdict}")
        if keeps and not excess:
            self.changes[step] = change
            self.metrics = metrics
            self.flops = flops
        return not excess

    def _report_row(self, text: str, flops: Counter[nn.Module], result: str) -> None:
        gain = "" if flops is self.flops else f"({flops.total() / self.flops.total() - 1:+.0%})"
        self._report(f"  {text:<{_TEXT_WIDTH}}{flops.total() / _GIGA:8.2f} GFLOP {gain:<7}{result}")

    def _skip(self, step: str, reason: str) -> None:
        self._report(f"  skipped {step}: {reason}")

    def _view_name(self) -> str:
        return "a tile" if self._data.metadata.tile else "an image"
