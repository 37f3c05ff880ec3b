"""The call that gets exported: the model's own, so that subclasses and hooks mean in the file what they do in torch."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from roihead.detector import Detector, head_of
from roihead.head import RoIHead

DETAILS = ("class_scores", "roi_features")


class Inference(nn.Module):
    """Takes the model's inputs, then any thresholds, and returns its outputs in a tuple.

    Attributes:
        output_names: gives their names, once it has been called. An override may add its own.
    """

    def __init__(self, model: Detector | RoIHead, thresholds: bool, details: Sequence[str]) -> None:
        super().__init__()
        head = head_of(model)
        if unknown := [name for name in details if name not in DETAILS or name in head.output_names]:
            raise ValueError(f"cannot add the output {unknown[0]!r}. There are {' and '.join(DETAILS)}, once each")
        self.model, self.thresholds, self.details = model, thresholds, list(dict.fromkeys(details))
        self.takes_proposals = hasattr(getattr(model, "rpn", None), "is_given")
        if (thresholds or details) and (obstacle := _obstacle_to_options(model)):
            raise ValueError(
                f"{'threshold_inputs' if thresholds else 'outputs'} would bypass {obstacle}. Export without that "
                "option, or make the change in an override of RoIHead.detect_tensors that takes `thresholds` and "
                "`details`"
            )
        if isinstance(model, Detector) and _is_changed(model, Detector, "forward"):
            warnings.warn(
                "the file holds the detector's `detect`, without your change to its `forward`. To export that change, "
                "make it in `detect`",
                stacklevel=4,
            )
        # A closure, since torch.export undoes what `forward` does to attributes.
        names: list[str] = []
        self.output_names: Callable[[], list[str]] = lambda: names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        thresholds = (inputs[-2], inputs[-1]) if self.thresholds else None
        *given, image_sizes = inputs[:-2] if self.thresholds else inputs
        if not isinstance(self.model, Detector):
            found = self._run_head(given[:-2], given[-2], given[-1], image_sizes, thresholds=thresholds)
        elif self.takes_proposals:
            taken = self.model.take_given(given[0], given[1], given[2], image_sizes)
            found = self._run_head(*taken, image_sizes, thresholds=thresholds)
        elif self.thresholds or self.details:
            found = self._run_head(*self.model.propose(given[0], image_sizes), image_sizes, thresholds=thresholds)
        else:
            found = self.model.detect(given[0], image_sizes)
        names = self.output_names()
        names[:] = [name for name in found if name != "source" or not isinstance(self.model, Detector)]
        return tuple(found[name] for name in names)

    def _run_head(self, *inputs: Any, thresholds: tuple[Tensor, Tensor] | None) -> dict[str, Tensor]:
        head: Any = head_of(self.model)
        if self.thresholds or self.details:
            # A head that the first release scripted has the options under another name.
            method = head.detect_tensors if _takes_options(head) else head._detect_tensors
            values = dict(
                zip([*head.output_names, *DETAILS], method(*inputs, thresholds, bool(self.details)), strict=False)
            )
            return {name: values[name] for name in (*head.output_names, *self.details)}
        if isinstance(head, torch.jit.ScriptModule) and not _changes_call(head):  # whose dict ONNX cannot follow
            return dict(zip(head.output_names, head.detect_tensors(*inputs), strict=True))
        found: dict[str, Tensor] = head(*inputs)
        return found


def _is_changed(module: nn.Module, base: type, method: str) -> bool:
    hooked = method == "forward" and bool(module._forward_hooks or module._forward_pre_hooks)
    return hooked or getattr(getattr(module, method), "__func__", None) is not getattr(base, method)


def _changes_call(head: Any) -> bool:
    """Whether calling the head does more than name the results of its `detect_tensors`."""
    if isinstance(head, torch.jit.ScriptModule):
        overrides = getattr(head, "overrides_call", head.original_name != "RoIHead")
        return bool(overrides or head._forward_hooks or head._forward_pre_hooks)
    return _is_changed(head, RoIHead, "forward") or _is_changed(head, RoIHead, "detect")


def _takes_options(head: Any) -> bool:
    if isinstance(head, torch.jit.ScriptModule):
        return "details" in (argument.name for argument in head.detect_tensors.schema.arguments)
    try:
        inspect.signature(head.detect_tensors).bind(*[None] * 6)
    except TypeError:
        return False
    return True


def _obstacle_to_options(model: Detector | RoIHead) -> str | None:
    """The options go straight to `detect_tensors`. So nothing on the way there may have been changed."""
    head = head_of(model)
    if isinstance(model, Detector) and _is_changed(model, Detector, "detect"):
        return "the detector's own `detect`"
    if _changes_call(head):
        return "the head's own `forward`, `detect` or hooks"
    if not _takes_options(head) and getattr(head, "original_name", None) != "RoIHead":
        return "the head's own `detect_tensors`"
    return None
