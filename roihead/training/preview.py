"""What `roihead train` would choose for its default model, found by its own functions but with no model. No torch."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..models.spec import ModelSpec
from ..structures.dataset import Dataset, annotations_of
from ..structures.metadata import Resize
from . import planning
from .attributes import describe_attribute, plan_attributes
from .band_statistics import measure_bands
from .config import TrainConfig
from .splits import Splits, choose_splits
from .tile_choice import check_tile, choose_tile

_SPEC_FIELDS = (
    *("masks", "keypoints", "oriented", "size", "tile", "bands", "value_range"),
    *("anchor", "aspect_ratios", "detections"),
)


class RunPreview(NamedTuple):
    """The plan of a run on a CPU. A GPU gets `gpu_model`, and a batch that suits its memory."""

    splits: Splits
    spec: ModelSpec
    gpu_model: str
    batch: int
    steps: int
    flips: str
    rotation: float
    notes: list[str]  # for the user: the reasons for the choices

    def describe(self) -> list[str]:
        spec = self.spec
        assert spec.size is not None
        lines = [
            f"  model: {spec.source} on a CPU, or {self.gpu_model} on a GPU",
            f"  outputs: {planning.describe_outputs(spec)}",
            f"  image size: {spec.size[0]} on the shorter side, and at most {spec.size[1]} on the longer",
            *(f"  attribute {describe_attribute(attribute)}" for attribute in spec.attributes or ()),
            *planning.describe_inputs(spec),
            f"  anchors: from {spec.anchor:.0f} pixels",
            f"  limit: {spec.detections:,} detections per image",
            f"  steps: {self.steps:,} of {self.batch} images. A GPU may take fewer steps of more images",
            f"  flips: {self.flips}",
        ]
        if self.rotation:
            lines.append(f"  rotations: up to {self.rotation:g} degrees")
        return lines + self.notes

    def to_json(self) -> dict[str, Any]:
        model = {name: getattr(self.spec, name) for name in _SPEC_FIELDS}
        recipe = {"batch": self.batch, "steps": self.steps, "flips": self.flips, "rotation": self.rotation}
        notes = self.splits.notes + self.notes
        return {"model": self.spec.source, "gpu_model": self.gpu_model, **model, **recipe, "notes": notes}


def preview_run(dataset: Dataset, config: TrainConfig, file_digests: Mapping[str, bytes]) -> RunPreview:
    """Returns the plan, or raises the ValueError with which `roihead train` would refuse the data.

    `file_digests` has the digest of each image's file, by its path.
    """
    splits = choose_splits(dataset, file_digests, None, bool(config.include_trained))
    if config.tile:
        check_tile(config.tile, splits.train)
    statistics = measure_bands(splits.train, config.bands, config.value_range, others=splits.val)
    samples = [sample.to_oriented() for sample in splits.train] if config.oriented else splits.train
    model = planning.default_model(samples, on_gpu=False)
    choices = planning.ModelChoices(model, config.size, config.tile or None, bool(config.oriented))
    spec = planning.plan_model(choices, samples, dataset.class_names(), statistics)
    # Train chooses its model before it divides the images.
    all_samples = [sample.to_oriented() for sample in dataset.samples()] if config.oriented else dataset.samples()
    notes = []
    if not config.oriented and any(annotation.oriented_box for annotation in annotations_of(samples)):
        notes.append("The labels have oriented boxes. Without --oriented, the upright boxes around them are trained on")
    if config.tile is None:
        assert spec.size is not None
        tile = choose_tile(samples, Resize(*spec.size, None), has_fixed_input=config.size is not None)
        if tile:
            notes.append(tile.reason)
            spec = planning.plan_model(choices._replace(tile=tile.side), samples, dataset.class_names(), statistics)
    return RunPreview(
        splits=splits,
        spec=dataclasses.replace(spec, attributes=plan_attributes(config.attributes, samples) or None),
        gpu_model=planning.default_model(all_samples, on_gpu=True),
        batch=planning.DEFAULT_BATCH,
        steps=planning.default_steps(model, samples, spec.tile, planning.DEFAULT_BATCH),
        flips=planning.default_flips(dataset, samples, notes.append),
        rotation=planning.default_rotation(samples, notes.append) if spec.oriented else 0,
        notes=notes,
    )
