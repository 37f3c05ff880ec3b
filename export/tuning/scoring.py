"""Scores the models that tuning tries, and says whether one has lost too much."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from roihead.data.images import ImageSource
from roihead.data.images.source import ImageError
from roihead.detector import Detector
from roihead.evaluation.evaluator import Evaluator
from roihead.evaluation.matching import ANY_SIZE
from roihead.evaluation.metrics import Metrics
from roihead.evaluation.sizes import SIZES
from roihead.structures.annotation import IOU_TYPES
from roihead.structures.detections import Detections

from ..torch_predictor import TorchPredictor
from .data import MIN_OBJECTS, TuningData

_MAX_BACKBONE_BYTES = 2 << 30
_MAX_RPN_BYTES = 1 << 29
_MIN_AP = 0.05
_GROUP_FACTOR = 4  # one class or one size of object may lose this many times what the mean may
_ROUNDING = 1e-9


class _Memo:
    """Stands in for a module's `forward`, and stores its results until they fill `max_bytes`.

    Every trial goes through the images in order, so replacing older results would leave none to be used again.
    """

    def __init__(self, module: nn.Module, max_bytes: int) -> None:
        self._module = module
        self._forward = module.forward
        self._free_bytes = max_bytes
        self._results: dict[bytes, Any] = {}

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        tensors = tree_leaves(inputs)
        if options or not all(isinstance(tensor, Tensor) for tensor in tensors):  # a subclass calls it in its own way
            return self._forward(*inputs, **options)
        digest = hashlib.sha256()
        for tensor in tensors:
            digest.update(str(tensor.shape).encode())
            digest.update(tensor.contiguous().numpy().data)
        key = digest.digest()
        if key in self._results:
            return self._results[key]
        result = self._forward(*inputs)
        size = sum(leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
        if size <= self._free_bytes:
            self._free_bytes -= size
            self._results[key] = result
        return result

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        had_its_own = "forward" in vars(self._module)
        self._module.forward = self
        try:
            yield
        finally:
            del self._module.forward
            if had_its_own:
                self._module.forward = self._forward


class Scorer:
    """Scores variants of a model that share its backbone and its RPN's layers, whose results it remembers."""

    def __init__(self, model: Detector, data: TuningData) -> None:
        self._data = data
        self._memos = [_Memo(model.backbone, _MAX_BACKBONE_BYTES)]
        if isinstance(getattr(model.rpn, "head", None), nn.Module):
            self._memos.append(_Memo(model.rpn.head, _MAX_RPN_BYTES))

    def __call__(self, model: Detector) -> Metrics:
        with contextlib.ExitStack() as stack:
            for memo in self._memos:
                stack.enter_context(memo.in_use())
            return score(TorchPredictor(model, self._data.metadata), model.roi_heads.output_names, self._data)


def score(detect: Callable[[ImageSource], Detections], outputs: Sequence[str], data: TuningData) -> Metrics:
    """Scores a predictor on the validation images. `outputs` are the names of its model's outputs."""
    evaluator = Evaluator.for_model(data.metadata, outputs, data.validation, data.class_names)
    for sample, image in data.reader.read(data.validation):
        try:
            evaluator.add(sample, detect(image))
        except ImageError as error:  # a large file shows damaged pixels only now
            data.reader.skip(sample.path, error)
    data.drop_unreadable()
    return evaluator.metrics()


class Budget:
    """What tuning may lose of the untuned model's APs. Raises if its box AP is too low to judge by.

    Attributes:
        judged: the IoU types that are labelled and found well enough for a loss to show.
    """

    def __init__(self, untuned: Metrics, max_drop: float) -> None:
        self.untuned = untuned
        self._max_drop = max_drop
        min_ap = max(_MIN_AP, 2 * max_drop)
        self.judged = [
            iou_type
            for iou_type, ap in untuned.ap().items()
            if ap >= min_ap and (iou_type == "bbox" or self._counts(iou_type, ANY_SIZE).sum() >= MIN_OBJECTS)
        ]
        if "bbox" not in self.judged:
            raise ValueError(
                f"the model's box AP on the validation images is {untuned.ap()['bbox']:.4f}, and under {min_ap:g} a "
                "loss would not show. Check its weights, and that its classes are those of the labels"
            )

    def excess(self, tuned: Metrics) -> str | None:
        """Returns which AP has fallen too far, in words, or None if none has."""
        for iou_type, name, before, after, allowed in self._comparisons(tuned):
            if before - after > allowed + _ROUNDING:
                return f"the {IOU_TYPES[iou_type]} AP{name} would fall by {before - after:.4f}"
        return None

    def _comparisons(self, tuned: Metrics) -> Iterator[tuple[str, str, float, float, float]]:
        """Yields the IoU type, the name, both values and the allowed drop of each AP.

        A mean would hide the loss of a rare class or size, so each of those has a limit too. It includes half of what
        one object is worth, since the AP of a few objects moves in large steps.
        """
        untuned = self.untuned
        for iou_type, ap in untuned.ap().items():
            yield iou_type, "", ap, tuned.ap()[iou_type], self._max_drop
        group_drop = _GROUP_FACTOR * self._max_drop
        for iou_type in self.judged:
            for name, count in zip(
                untuned.matches[iou_type].class_names, self._counts(iou_type, ANY_SIZE), strict=True
            ):
                if count:
                    aps = untuned.class_ap(name)[iou_type], tuned.class_ap(name)[iou_type]
                    yield iou_type, f" of {name}", *aps, group_drop + 0.5 / count
            for index, size in enumerate(SIZES):
                counts = self._counts(iou_type, index)
                if index != ANY_SIZE and counts.any():
                    aps = untuned.size_ap(size)[iou_type], tuned.size_ap(size)[iou_type]
                    yield iou_type, f" of {size} objects", *aps, group_drop + np.mean(0.5 / counts[counts > 0])

    def _counts(self, iou_type: str, size: int) -> Any:
        """Returns how many objects of this size each class has."""
        matches = self.untuned.matches[iou_type]
        return np.bincount(matches.object_classes[matches.is_counted[:, size]], minlength=len(matches.class_names))
