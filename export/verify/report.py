"""What `roihead verify` found, as data and in words."""

from dataclasses import dataclass
from typing import Any

from roihead.evaluation.comparison import Pair

_UNITS = {"box": " px", "keypoint": " px", "angle": " degrees", "mask": " of IoU", "score": "", "attribute": ""}


@dataclass(frozen=True)
class ImagePair(Pair):
    """A pair of detections, with the file of their image and the name of their class."""

    file: str
    name: str

    def __str__(self) -> str:
        return f"{self.name} {self.score:.3f} at {self.box} in {self.file}"


@dataclass(frozen=True)
class VerifyReport:
    """The result of a comparison. Its fields are the keys that `--json` prints."""

    passed: bool
    failures: list[str]
    provider: str
    precision: str
    tuning: list[str]  # what `export --tune` dropped
    settings_from_export: dict[str, Any]  # the export's settings that were applied to the source
    tolerances: dict[str, float]
    images: int
    detections: int  # a detection that both sides have counts once
    matched: int  # the detections that both sides have
    agreeing: int  # the matched detections whose differences are within the tolerances
    worst: dict[str, ImagePair]  # the pair that differs most, for each kind of difference
    unmatched: list[ImagePair]  # the highest-scoring detections that only one side has
    ap: dict[str, dict[str, float]]  # the APs under the keys "source" and "export", if there are labels
    latency_ms: dict[str, float]

    def lines(self) -> list[str]:
        lines = [f"Both ran with the export's {name}, {value}" for name, value in self.settings_from_export.items()]
        if self.tuning:
            lines.append(f"The export was tuned, so single detections may differ: {'; '.join(self.tuning)}")
        lines.append(
            f"{self.images} images, {self.detections} detections: {self.matched} have a partner, and "
            f"{self.agreeing} agree"
        )
        for name, pair in self.worst.items():
            difference = f"{pair.differences[name]:.2g}{_UNITS[name]}"
            lines.append(f"  worst {name}: {difference} (tolerance {self.tolerances[name]}), {pair}")
        lines += [f"  only in the {pair.only_in}: {pair}" for pair in self.unmatched]
        for name, source_ap in self.ap.get("source", {}).items():
            lines.append(f"{name} AP: source {source_ap:.4f}, export {self.ap['export'][name]:.4f}")
        lines.append(
            f"Median per image: source {self.latency_ms['source']:.1f} ms on cpu, "
            f"export {self.latency_ms['export']:.1f} ms on {self.provider}"
        )
        advice = "Check that the model and the weights are those that were exported"
        if self.precision == "int8":
            advice = "INT8 may cost this model too much. Calibrate it on more typical images, or export without --int8"
            if not self.ap:
                lines.append("INT8 moves single detections. Give labels with --data to judge it by AP")
        if self.tuning:
            advice += ". If these images differ from those that it was tuned on, tune it on such images"
        lines.append("Passed" if self.passed else f"Failed: {'; '.join(self.failures)}. {advice}")
        return lines
