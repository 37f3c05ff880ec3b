"""`roihead verify`: runs a model and its export on the same images, and reports how they differ."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

from roihead.converters import convert, library_of
from roihead.data.coco import CocoFile, Row, result_rows
from roihead.data.images import ImageSet
from roihead.data.pixels import Pixels, as_image, to_bytes, to_floats
from roihead.detector import Detector
from roihead.evaluation.comparison import TOLERANCES, pair_up
from roihead.inference.predictor import Predictor
from roihead.models.overrides import Overrides
from roihead.structures.mask_forms import finish_masks, run_lengths
from roihead.structures.metadata import Metadata

from .graph.inputs import describe

_MAX_SHOWN = 5
_MAX_PASTED = 1 << 26  # values of an image's masks. Past it, the source's are pasted as Predictor's are


def verify(
    source: nn.Module, predictor: Predictor, images: ImageSet, listed: CocoFile | None, asked: Mapping[str, float]
) -> dict[str, Any]:
    """The report, as `--json` prints it. `asked` overrides tolerances."""
    metadata = predictor.metadata
    source, changes = _as_exported(source, predictor)
    resizes_alike = (
        "frames" not in predictor.inputs
        or metadata.exact_frames
        or (metadata.resize and metadata.resize.filter == "bilinear")
    )
    is_exact = metadata.precision == "float32" and predictor.provider == "cpu" and resizes_alike
    tolerances = TOLERANCES.get(metadata.precision, TOLERANCES["exact" if is_exact else "reduced"]) | dict(asked)
    categories = listed.by_label(metadata.num_classes, metadata.background, metadata.class_names) if listed else {}
    seen = to_bytes if "frames" in predictor.inputs else np.asarray  # such a file takes only 8 bits
    sides = {
        "export": _Timed(lambda pixels: predictor([as_image(pixels)])[0]),
        "source": _Timed(lambda x: run_in_torch(source, seen(x), metadata)),
    }
    results: dict[str, list[Row]] = {name: [] for name in sides}
    pairs: list[dict[str, Any]] = []
    agreeing = 0
    # One side after the other, since each runtime's idle threads would slow the other's.
    exported = {path: sides["export"](pixels) for path, pixels in images}
    for path, pixels in images:
        found = {"export": exported.pop(path), "source": sides["source"](pixels)}
        for pair in pair_up(**found):
            pairs.append({"file": str(path), "name": metadata.name_of(pair.label), **dataclasses.asdict(pair)})
            agreeing += pair.agrees(tolerances)
        if listed:
            listed.note_size(images.ids[path], *pixels.shape[:2])
        for name in sides:
            results[name] += result_rows(found[name], images.ids[path], categories, metadata.is_detectron2)
    if not pairs:
        raise ValueError("nothing was detected, so nothing was compared. Give images with objects that the model knows")

    matched = [pair for pair in pairs if not pair["only_in"]]
    failures = [f"{len(images.failed)} of the images could not be read"] * bool(images.failed)
    if agreeing < tolerances["share"] * len(pairs):
        failures.append(f"fewer than {tolerances['share']:.0%} of the detections agree")
    ap = {}
    if listed:
        run = [image_id for path, image_id in images.ids.items() if path not in images.failed]
        ap = {name: listed.average_precision(rows, run) for name, rows in results.items()}
        for kind, value in ap["source"].items():
            if abs(value - ap["export"].get(kind, 0)) > tolerances["ap"]:
                failures.append(f"the {kind} APs differ by more than {tolerances['ap']}")
    kinds = matched[0]["differences"] if matched else ()
    return {
        "passed": not failures,
        "failures": failures,
        "provider": predictor.provider,
        "precision": metadata.precision,
        "settings_from_export": changes,
        "tolerances": tolerances,
        "images": len(images.ids) - len(images.failed),
        "detections": len(pairs),
        "matched": len(matched),
        "agreeing": agreeing,
        "worst": {kind: max(matched, key=lambda pair: pair["differences"][kind]) for kind in kinds},
        "unmatched": sorted((pair for pair in pairs if pair["only_in"]), key=lambda pair: -pair["score"])[:_MAX_SHOWN],
        "ap": ap,
        "latency_ms": {name: 1000 * statistics.median(side.seconds) for name, side in sides.items()},
    }


def as_lines(report: Mapping[str, Any]) -> list[str]:
    def place(pair: Mapping[str, Any]) -> str:
        return f"{pair['name']} {pair['score']:.3f} at {pair['box']} in {pair['file']}"

    lines = [f"Both ran with the export's {name}, {value}" for name, value in report["settings_from_export"].items()]
    lines.append(
        "{images} images, {detections} detections: {matched} have a partner, and {agreeing} agree".format(**report)
    )
    for kind, pair in report["worst"].items():
        unit = {"score": "", "angle": " degrees", "mask": " of IoU"}.get(kind, " px")
        amount = f"{pair['differences'][kind]:.2g}{unit} (tolerance {report['tolerances'][kind]})"
        lines.append(f"  worst {kind}: {amount}, {place(pair)}")
    lines += [f"  only in the {pair['only_in']}: {place(pair)}" for pair in report["unmatched"]]
    for kind, value in report["ap"].get("source", {}).items():
        lines.append(f"{kind} AP: source {value:.4f}, export {report['ap']['export'].get(kind, 0):.4f}")
    source, export = report["latency_ms"]["source"], report["latency_ms"]["export"]
    lines.append(f"Median per image: source {source:.1f} ms on cpu, export {export:.1f} ms on {report['provider']}")
    advice = "Check that the model and the weights are those that were exported"
    if report["precision"] == "int8":
        advice = "INT8 may cost this model too much. Calibrate it on more typical images, or export without --int8"
        lines += ["INT8 moves single detections. Give --coco FILE to judge it by AP"] * (not report["ap"])
    return [*lines, "Passed" if report["passed"] else f"Failed: {'; '.join(report['failures'])}. {advice}"]


def _as_exported(source: nn.Module, predictor: Predictor) -> tuple[nn.Module, dict[str, object]]:
    """The model to compare with, and the limits that the export changed. torchvision's runs as it is, if it can."""
    own = source if isinstance(source, Detector) else convert(source)
    expected, actual = describe(own, None), predictor.metadata
    if actual.num_classes not in (None, expected.num_classes):
        raise ValueError(f"the source has {expected.num_classes} classes, but the export {actual.num_classes}")
    if unlike := {"masks", "keypoints"} & (set(own.roi_heads.output_names) ^ set(predictor.outputs)):
        raise ValueError(f"only one of the source and the export has {unlike.pop()}")
    if expected.oriented != actual.oriented:
        raise ValueError("only one of the source and the export is oriented")
    changes = Overrides.of(actual).changes(Overrides.of(expected))
    if changes or library_of(source) != "torchvision":
        source = Overrides(**changes).apply(own)  # type: ignore[arg-type]
    return source.to("cpu", torch.float32).eval(), changes


def run_in_torch(
    model: nn.Module, pixels: Pixels, metadata: Metadata, device: Any = "cpu", form: str = "rle"
) -> dict[str, Any]:
    """The detections as `Predictor` gives them, with any masks as "rle" or "unpasted"."""
    size = pixels.shape[:2]
    is_large = form != "rle" or size[0] * size[1] * (metadata.max_detections or 100) > _MAX_PASTED
    image = torch.from_numpy(to_floats(pixels)).permute(2, 0, 1)
    with torch.no_grad(), _sparing(model) if is_large else contextlib.nullcontext():
        [found] = model([image.to(device)])
    arrays = {name: value.cpu().numpy() for name, value in found.items()}
    for name in (name for name, kind in metadata.kinds.items() if kind == "masks" and name in arrays):
        if is_large:
            arrays[name] = finish_masks(
                arrays[name][:, 0], arrays["boxes"], size, metadata.paste == "aligned", form, metadata.mask_threshold
            )
        else:
            arrays[name] = [run_lengths(mask[0] >= metadata.mask_threshold) for mask in arrays[name]]
    return arrays


@contextlib.contextmanager
def _sparing(model: Any) -> Iterator[None]:
    """Within this the model pastes no masks, and torchvision's makes no copies of the image to normalise it."""

    def unpasted(masks: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return masks

    def in_place(image: torch.Tensor) -> torch.Tensor:
        mean, std = (
            image.new_tensor(x)[:, None, None] for x in (model.transform.image_mean, model.transform.image_std)
        )
        return image.sub_(mean).div_(std)

    with contextlib.ExitStack() as stack:
        if isinstance(model, Detector):
            stack.enter_context(mock.patch("roihead.detector.model.paste_masks", unpasted))
        else:
            stack.enter_context(mock.patch("torchvision.models.detection.transform.paste_masks_in_image", unpasted))
            stack.enter_context(mock.patch.object(model.transform, "normalize", in_place))
        yield


class _Timed:
    """Times each call but an extra first one, which pays for the setting up."""

    def __init__(self, run: Callable[[Pixels], dict[str, Any]]) -> None:
        self.run = run
        self.seconds: list[float] = []

    def __call__(self, pixels: Pixels) -> dict[str, Any]:
        if not self.seconds:
            self.run(pixels)
        start = time.perf_counter()
        found = self.run(pixels)
        self.seconds.append(time.perf_counter() - start)
        return found
