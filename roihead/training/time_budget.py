"""Finds how many steps fit into `--minutes`.

The learning rate of every step depends on the count of steps. So the steps that are timed train a copy of the model,
which is then thrown away, and the run itself is just what it would be with `--steps`.
"""

import dataclasses
import gc
import math
import time
from collections.abc import Sequence

import torch

from ..detector import Detector
from ..evaluation.summary import MAX_WORST_IMAGES
from ..export.graph.onnx_file import hide_exporter_warnings
from ..head.copying import copy_module
from ..structures.dataset import Sample
from .batches import Batches
from .config import Settings
from .loading import load_batches
from .processes import Processes
from .schedule import steps_that_fit
from .trainer import Trainer
from .validation import Validator

MIN_STEPS = 2
_TIMING_SHARE = 0.06  # of the whole time
_MAX_TIMING_SECONDS = 60
_MIN_TIMED_STEPS = 6
_WARM_UP_STEPS = 2  # and at least the first third: kernels are chosen, memory is reserved, and graphs are captured
_TIMED_IMAGES = 4
_USED_SHARE = 0.95  # the rest is a margin for the estimates

# What is estimated and not timed, in seconds of an idle core.
_EXPORT_SECONDS = 8.0
_EXPORT_SECONDS_PER_TENSOR = 0.03
_REPORT_SECONDS = 2.0
_SAVE_SECONDS = 0.5  # mostly the plot of the metrics
_SAVED_BYTES_PER_SECOND = 200e6
_SAVED_COPIES = 5  # the weights, their average, the best ones, and AdamW's two moments


def fit_steps(
    model: Detector,
    settings: Settings,
    batches: Batches,
    processes: Processes,
    workers: int,
    class_names: list[str],
    samples: Sequence[Sample],
    started: float,
) -> int:
    """Returns the count of steps with which the run ends in time. All processes must call it, and get the same count.

    Args:
        model: the run's model, which does not change.
        settings: the run's, with its minutes and the default count of steps.
        samples: the validation images.
        started: when the run began, by `time.monotonic`.
    """
    assert settings.minutes is not None
    budget = 60 * settings.minutes
    processes.print(f"Timing some steps, to fit the run into {settings.minutes:g} minutes")
    with processes.select_device(), hide_exporter_warnings():
        processes.all_gather(None)  # joins the processes
        setup_began = time.monotonic()
        cpu_began = time.thread_time()
        trial = Trainer(copy_module(model), settings, processes)
        module = trial.wrap_model()
        setup_seconds = time.monotonic() - setup_began
        # This is Python on one core, as an export is. A busy machine slows both alike.
        slowdown = max(setup_seconds / max(time.thread_time() - cpu_began, 1e-3), 1) if setup_seconds > 0.2 else 1

        timing_seconds = min(_TIMING_SHARE * budget, _MAX_TIMING_SECONDS)
        step_seconds = _time_steps(trial, module, dataclasses.replace(batches), workers, timing_seconds)
        trial.release_graphs()
        validator = Validator(trial.ema_model, class_names, samples, processes.device)
        all_images_seconds = _time_validation(validator, is_tiled=batches.cropper is not None)
        del trial, module, validator
        gc.collect()
        torch.cuda.empty_cache()

        tensors = model.state_dict().values()
        weight_bytes = sum(tensor.nbytes for tensor in tensors)
        save_seconds = slowdown * (_SAVE_SECONDS + _SAVED_COPIES * weight_bytes / _SAVED_BYTES_PER_SECOND)
        ending_seconds = slowdown * (_EXPORT_SECONDS + _EXPORT_SECONDS_PER_TENSOR * len(tensors) + _REPORT_SECONDS)
        if len(samples) > MAX_WORST_IMAGES:  # the report runs those again
            ending_seconds += all_images_seconds * MAX_WORST_IMAGES / len(samples)
        seconds = _USED_SHARE * budget - (time.monotonic() - started) - setup_seconds - save_seconds - ending_seconds
        validation_seconds = all_images_seconds / processes.world_size + save_seconds
        steps: int = min(processes.all_gather(steps_that_fit(seconds, step_seconds, validation_seconds)))

    processes.print(
        f"A step takes {step_seconds:.3g} s, a validation {validation_seconds:.1f} s, and the export with the report "
        f"about {ending_seconds:.0f} s"
    )
    if steps < MIN_STEPS:
        processes.print(f"That leaves no time to train, so the run takes {MIN_STEPS} steps. Give more --minutes")
    return max(steps, MIN_STEPS)


def _time_steps(trainer: Trainer, module: torch.nn.Module, batches: Batches, workers: int, seconds: float) -> float:
    """Trains for about this long, and returns the seconds of one step, with the loading of its batch."""
    times = [time.monotonic()]
    for batch in load_batches(batches, trainer, workers):
        trainer.take_step(module, batch)
        times.append(time.monotonic())
        is_done = trainer.step >= _MIN_TIMED_STEPS and times[-1] > times[0] + seconds
        if any(trainer.processes.all_gather(is_done)):
            break
    trainer.loss_log.check()  # waits for a GPU
    first = max(trainer.step // 3, _WARM_UP_STEPS)
    return (time.monotonic() - times[first]) / (trainer.step - first)


def _time_validation(validator: Validator, is_tiled: bool) -> float:
    """Returns the seconds that one process would take for all validation images, from a few of them."""
    samples = validator.samples
    timed = samples[:1] if is_tiled else samples[:: math.ceil(len(samples) / _TIMED_IMAGES)]

    def work(images: Sequence[Sample]) -> int:
        return sum(math.prod(sample.size) for sample in images) if is_tiled else len(images)

    began = time.monotonic()
    validator.score(timed)
    return (time.monotonic() - began) * work(samples) / work(timed)
