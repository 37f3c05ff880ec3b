"""A whole run: reading the labels, planning, training and exporting."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.ops import FrozenBatchNorm2d

from .._files import PathLike
from ..data.coco import result_rows
from ..data.labels import Labels, read_labels
from ..data.pixels import Pixels
from ..detector import Detector
from ..evaluation.metrics import Scores
from ..evaluation.report import match_each, scored_kinds
from ..export.graph.inputs import describe
from ..export.graph.onnx_file import export_onnx, quietly
from ..export.verify import run_in_torch
from ..inference.tiles import Grid, detect_in_tiles, finished
from ..models.sources import neighbours_of
from ..models.spec import KEY, ModelSpec
from ..structures.annotations import KINDS, Example
from . import planning
from .band_statistics import measure_bands, weigh_bands
from .batches import Batches, Targets
from .crops import Crops, tiles_in
from .loop import Trainer, in_words
from .ranks import Ranks
from .run import Run, Settings

_AXES = {"none": (), "horizontal": (0,), "both": (0, 1)}
_PRECISIONS = ("float32", "float16", "bfloat16")
_EPOCHS, _MIN_STEPS = 12, 1000


def train(
    data: PathLike,
    output: PathLike,
    *,
    model: str | None = None,
    weights: PathLike | None = None,
    steps: int | None = None,
    batch: int | None = None,
    lr: float | None = None,
    size: int | None = None,
    tile: int | None = None,
    bands: Sequence[int] | None = None,
    value_range: Sequence[float] | None = None,
    flips: str | None = None,
    amp: str | None = None,
    seed: int | None = None,
    resume: bool = False,
    workers: int | None = None,
    device: str | None = None,
    ignore: Sequence[str] | None = None,
    detectron2: PathLike | None = None,
    oriented: bool = False,
    rotation: float | None = None,
) -> dict[str, float]:
    """Trains a detector, and leaves checkpoint.pth and model.onnx in the folder `output`. It prints what it chooses.

    Args:
        data: a folder, a COCO file or a data.yaml.
        model: "timm:NAME", or any source of `roihead.export.load_model`.
        weights: a file to start from, or "none". A model that is only a name starts from its published ones.
        batch: images per step and process.
        lr: the highest learning rate.
        size: the shorter side of a resized image.
        tile: trains on windows of this side, in the images' pixels.
        bands, value_range: as in `Predictor`. By default they are measured.
        flips: "none", "horizontal" or "both".
        amp: "float16" or "bfloat16" for mixed precision, or "float32".
        resume: goes on from the checkpoint in `output`, with its settings.
        workers: processes that load images.
        ignore, detectron2: as in `roihead.export.load_model`.
        oriented: trains an Oriented R-CNN, on each object's oriented box or the smallest rectangle around it.
        rotation: turns half of its images by up to so many degrees. By default 180, or 0 if most boxes are upright.

    Returns:
        The best checkpoint's validation AP: `bbox` and, where they apply, `segm` and `keypoints`.
    """
    asked: dict[str, Any] = {"model": model, "weights": weights and os.fspath(weights), "steps": steps, "batch": batch}
    asked |= {"lr": lr, "size": size, "flips": flips, "amp": amp, "seed": seed, "tile": tile}
    asked |= {"bands": np.asarray(bands).tolist(), "value_range": np.asarray(value_range).tolist()}
    asked |= {"ignore": ignore and list(ignore), "detectron2": detectron2 and os.fspath(detectron2)}
    asked |= {"oriented": oriented or None, "rotation": rotation}
    asked = {name: value for name, value in asked.items() if value is not None}
    _check(asked)
    ranks, run = Ranks(device), Run(Path(output))
    stored, labels = run.stored(resume), read_labels(data)
    training, validation = _split(labels, data, ranks)
    if oriented or (stored and stored["settings"].get("oriented")):
        training = [example.oriented() for example in training]
    asked |= {"processes": ranks.count, "labels": labels.digest()}
    chosen = _resumed(asked, stored["settings"]) if stored else _defaults(asked, training, labels, ranks) | asked

    with neighbours_of(chosen["model"]):
        torch.manual_seed(chosen["seed"])
        plan = planning.measure(chosen["model"], training, labels.class_names(), chosen["size"], chosen["tile"])
        plan = dataclasses.replace(
            plan,
            oriented=chosen.get("oriented", False),
            **measure_bands(training, chosen["bands"], chosen["value_range"]),
        )
        of_config = {name: chosen[name] for name in ("ignore", "detectron2") if chosen.get(name)}
        detector, plan = planning.start(plan, chosen["weights"], chosen["size"] is None, **of_config)
        if plan.oriented:  # which the model may be by itself
            training, validation = ([example.oriented() for example in part] for part in (training, validation))
            chosen["oriented"] = True
            if "rotation" not in chosen:
                chosen["rotation"] = _default_rotation(training, ranks)
        elif rotation:
            raise ValueError("--rotation needs --oriented")
        is_small = sum(parameter.numel() for parameter in detector.parameters()) < 20_000_000
        chosen.setdefault("lr", 6e-4 if is_small else 1e-4)
        chosen["data"] = str(Path(data).resolve())
        settings = Settings(**chosen)
        ranks.say(*planning.describe(detector, plan), _recipe(settings, ranks))

        mirrored = labels.mirrored_keypoints() or range(plan.keypoints)
        parts = (
            _drawn(training, plan.tile),
            Targets(detector, plan),
            detector.transform,
            _AXES[settings.flips],
            mirrored,
        )
        crops = Crops(plan.tile, plan.oriented) if plan.tile else None
        batches = Batches(*parts, settings.batch, settings.seed, ranks.own, ranks.count, crops, settings.rotation)
        weigh_bands(detector, batches)
        trainer = Trainer(detector.to(ranks.device), settings, ranks)
        if stored:
            trainer.load(stored)
            ranks.say(f"Resuming after step {trainer.step:,}")
        if workers is None:
            workers = min(len(os.sched_getaffinity(0)) // (4 * int(os.environ.get("LOCAL_WORLD_SIZE", 1))), 8)
        with ranks.joined(), quietly():
            notes = _notes(detector, plan, settings)
            trainer.train(batches, workers, lambda own: _validate(own, plan, validation, ranks), run, notes)
        best = trainer.best_row()
        if ranks.own == 0:
            trainer.average.load_state_dict(trainer.best)
            with quietly():
                export_onnx(trainer.average, run.model, class_names=notes["class_names"])
    ranks.say(f"Wrote {run.model}, from step {best['step']:,}: {in_words(best)}")
    return {kind: best[kind] for kind in KINDS if kind in best}


def _check(asked: Mapping[str, Any]) -> None:
    for name in ("steps", "batch", "lr", "size"):
        if not 0 < asked.get(name, 1) < math.inf:
            raise ValueError(f"{name} must be positive, not {asked[name]}")
    for name, choices in (("flips", tuple(_AXES)), ("amp", _PRECISIONS)):
        if asked.get(name, choices[0]) not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {asked[name]!r}")
    if asked.get("tile", 16) < 16:
        raise ValueError(f"a tile needs a side of at least 16, not {asked['tile']}")
    if not 0 <= asked.get("rotation", 0) <= 180:
        raise ValueError(f"rotation must be from 0 to 180 degrees, not {asked['rotation']}")
    if asked.get("seed", 0) < 0:
        raise ValueError(f"seed must not be negative, but is {asked['seed']}")


def _split(labels: Labels, data: PathLike, ranks: Ranks) -> tuple[list[Example], list[Example]]:
    training, validation, is_made = labels.for_training()
    ranks.say(*labels.describe({"train": training, "val": validation}))
    if unused := len({x.path for x in labels.splits.get("test", ())} - {x.path for x in training + validation}):
        ranks.say(f"The {unused:,} images of the test split are not used")
    if is_made:
        ranks.say("There is no validation split, so a fifth of the images are held out, by a fixed seed")
    elif shared := len({x.path for x in training} & {x.path for x in validation}):
        ranks.say(f"{shared:,} images are in both splits, so the validation AP will be too high")
    for name, examples in (("training", training), ("validation", validation)):
        if not any(x.has_size and not x.is_crowd for example in examples for x in example.objects):
            raise ValueError(f"the {name} split of {data} has no objects")
    return training, validation


def _drawn(examples: list[Example], tile: int | None) -> list[Example]:
    """What an epoch draws from: each image once for each tile that it holds, but not more often than its objects."""
    return [x for x in examples for _ in range(min(tiles_in(x, tile), len(x.objects) + 1) if tile else 1)]


def _defaults(asked: Mapping[str, Any], training: list[Example], labels: Labels, ranks: Ranks) -> dict[str, Any]:
    on_gpu, batch = ranks.device.type == "cuda", asked.get("batch", 2)
    can_flip = bool(labels.mirrored_keypoints()) or not any(
        x.keypoints for example in training for x in example.objects
    )
    if not can_flip and "flips" not in asked:
        ranks.say("Nothing says which keypoints are left and right, so images are not flipped")
    return {
        "model": planning.default_model(training, on_gpu),
        "weights": None,
        "steps": max(_EPOCHS * len(_drawn(training, asked.get("tile"))) // (batch * ranks.count), _MIN_STEPS),
        "batch": batch,
        **dict.fromkeys(("size", "tile", "bands", "value_range")),
        "flips": "horizontal" if can_flip else "none",
        "amp": "float32" if not on_gpu else "bfloat16" if torch.cuda.is_bf16_supported(False) else "float16",
        "seed": 0,
    }


def _default_rotation(training: list[Example], ranks: Ranks) -> float:
    """Small, round masks get upright rectangles at any angle, so a turned image would contradict their labels.

    If all are upright, only turned images can teach an angle.
    """
    upright = np.mean([x.rectangle[4] % 90 == 0 for example in training for x in example.objects if x.rectangle])
    if not 0.5 < upright < 1:
        return 180.0
    ranks.say(f"{upright:.0%} of the rectangles are exactly upright, so images are not turned. --rotation turns them")
    return 0.0


def _resumed(asked: Mapping[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    for name, value in asked.items():
        if value != stored.get(name):
            change = "other labels" if name == "labels" else f"{name} {stored.get(name)}, not {value}"
            raise ValueError(f"the run began with {change}. For a new run from its weights, give them with --weights")
    return stored


def _recipe(settings: Settings, ranks: Ranks) -> str:
    return (
        f"Training {settings.steps:,} steps of {settings.batch * ranks.count} images on {ranks.device.type} in "
        f"{settings.amp}, at a learning rate of {settings.lr:g}, with flips: {settings.flips}"
    ) + f", and turns of up to {settings.rotation:g} degrees" * bool(settings.rotation)


def _notes(model: Detector, plan: ModelSpec, settings: Settings) -> dict[str, Any]:
    """What a checkpoint holds beside the trainer's state."""
    return {
        "roihead_format": 2 if plan.mean or plan.oriented else 1,
        KEY: dataclasses.asdict(plan),
        "settings": dataclasses.asdict(settings),
        "class_names": plan.names_by_label(model),
        "frozen_norm_eps": next((x.eps for x in model.modules() if isinstance(x, FrozenBatchNorm2d)), None),
    }


def _validate(model: Detector, plan: ModelSpec, examples: list[Example], ranks: Ranks) -> dict[str, float]:
    """Each process takes its share of the images."""
    metadata = describe(model, plan.names_by_label(model))
    categories = {label: {"id": label, "name": name} for label, name in enumerate(plan.names_by_label(model))}

    def in_tiles(tiles: list[Pixels]) -> list[dict[str, Any]]:
        return [run_in_torch(model, tile, metadata, ranks.device, "unpasted") for tile in tiles]

    def detect(image: Any) -> list[dict[str, Any]]:
        if plan.tile:
            found = detect_in_tiles(image, Grid(image.shape, plan.tile, 0.2), in_tiles, metadata.kinds, 1)
            found = finished(
                found, image.shape[:2], metadata.kinds, metadata.paste == "aligned", "rle", metadata.mask_threshold
            )
        else:
            found = run_in_torch(model, image, metadata, ranks.device)
        return result_rows(found, 0, categories, metadata.is_detectron2)

    kinds = scored_kinds(examples, model.roi_heads.output_names)
    own = match_each(examples[ranks.own :: ranks.count], detect, metadata, kinds, plan.oriented, ranks.own == 0)
    return Scores([matched for part in ranks.gather(list(own)) for _, matched in part]).ap()
