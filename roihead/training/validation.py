"""Scores a model on a run's validation images, and writes the report of `roihead eval` from the result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from .._output_folder import OutputFolder
from ..data.images.source import ImageError
from ..data.sample_reader import SampleReader
from ..detector import Detector
from ..evaluation.evaluator import Evaluator, MatchedImage
from ..evaluation.metrics import ImageMatches, Metrics
from ..evaluation.page import Subject
from ..evaluation.report_files import FILE_NAMES, write_report
from ..evaluation.summary import MAX_WORST_IMAGES, EvaluationReport, find_worst, summarise
from ..export.graph.inputs import describe
from ..export.torch_predictor import TorchPredictor
from ..structures.dataset import Sample, common_folder


@dataclass
class Validation:
    """The result on some images.

    Attributes:
        samples, matches: the images that could be read, and their matches.
        at_limit: the paths of those whose detections fill the model's limit.
        examples: the detections of the first few, by path.
    """

    samples: list[Sample] = field(default_factory=list)
    matches: list[ImageMatches] = field(default_factory=list)
    at_limit: list[str] = field(default_factory=list)
    examples: dict[str, MatchedImage] = field(default_factory=dict)

    @classmethod
    def join(cls, shares: Sequence["Validation"]) -> "Validation":
        """Joins the results of several processes. The examples are the first one's."""
        return cls(
            [sample for share in shares for sample in share.samples],
            [matches for share in shares for matches in share.matches],
            [path for share in shares for path in share.at_limit],
            shares[0].examples,
        )


class Validator:
    """Scores a model, which must be in eval mode, as its weights are at each call.

    Args:
        class_names: the names by label, with the background's.
        samples: all validation images. Their labels decide what is scored.
    """

    def __init__(
        self, model: Detector, class_names: list[str], samples: Sequence[Sample], device: torch.device
    ) -> None:
        self.samples = samples
        self._metadata = describe(model, class_names)
        self.bands = self._metadata.pixel_format
        self._predictor = TorchPredictor(model, self._metadata, device)
        self._evaluator = Evaluator.for_model(
            self._metadata, model.roi_heads.output_names, samples, dict(enumerate(class_names))
        )

    def score(self, samples: Sequence[Sample], progress: bool = False) -> Validation:
        """Scores these of the images."""
        result = Validation()
        reader = SampleReader(self.bands, windowed=bool(self._metadata.tile))
        for sample, image in reader.read(samples, progress):
            try:
                detections = self._predictor(image)
            except ImageError as error:  # a large file shows damaged pixels only now
                reader.skip(sample.path, error)
                continue
            matched = self._evaluator.match(sample, detections)
            result.samples.append(sample)
            result.matches.append(matched.matches)
            if detections.fills_limit():
                result.at_limit.append(sample.path)
            if len(result.examples) < MAX_WORST_IMAGES:
                result.examples[sample.path] = matched
        return result

    def write_report(
        self, validation: Validation, folder: OutputFolder, model_name: str, data: str, class_names: Sequence[str]
    ) -> EvaluationReport:
        """Writes the report of a validation of the present weights. Only the worst images may be run again."""
        folder.check(FILE_NAMES)
        scored = validation.samples
        metrics = Metrics(validation.matches)
        worst = find_worst(validation.matches, metrics.best_f1().threshold)
        left_out = len(self.samples) - len(scored)
        report = summarise(metrics, scored, worst, class_names, left_out, 0, validation.at_limit)

        worst_samples = [scored[index] for index in worst]
        unseen = [sample for sample in worst_samples if sample.path not in validation.examples]
        examples = validation.examples | self.score(unseen).examples
        worst_images = [examples[sample.path] for sample in worst_samples]
        subject = Subject(model_name, Path(data).name, common_folder(scored), self._evaluator.oriented)
        write_report(folder, subject, report, metrics, worst_images, self.bands)
        return report
