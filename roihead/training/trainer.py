"""The recipe: AdamW or Muon with a warm-up and a cosine, mixed precision, and a moving average of the weights."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..detector import Detector
from ..head.copying import copy_module
from .batches import Batch
from .config import Settings
from .depthwise import speed_up_depthwise
from .input_buffers import InputBuffers, input_shapes
from .loss_log import LossLog, StepResult
from .muon import Muon
from .padded_batches import PaddedBatch
from .processes import Processes
from .schedule import has_finished, score_of
from .step_graphs import GraphError, StepGraphs
from .targets import Target

WEIGHT_DECAY = 0.05
MAX_GRAD_NORM = 5.0
MAX_WARMUP_STEPS = 500  # a shorter run warms up over 10% of its steps
FINAL_LR_SHARE = 0.01  # the last learning rate, as a share of the highest learning rate
MAX_EMA_STEPS = 2000
_MAX_CAUSE_LENGTH = 200  # how much of an error's message is printed


class Trainer:
    """Takes optimiser steps. Its state is all that a checkpoint needs to go on exactly.

    Random numbers follow from the seed and the step, so they have no state.

    Attributes:
        ema_model: a copy of the model with the averaged weights. Validation scores this copy.
        best_weights: the state dict of `ema_model` at its best validation.
        loss_log: the losses since the last validation.
        history: the step, learning rate, losses and APs at each validation.
    """

    def __init__(self, model: Detector, settings: Settings, processes: Processes) -> None:
        self.model = model
        self.settings = settings
        self.processes = processes
        self.ema_model = copy_module(model).eval().requires_grad_(False)
        self.optimiser = _make_optimiser(model, settings)
        self.scaler = self._make_scaler()
        self.step = 0
        self.best_weights = self._copy_ema_weights()
        self.history: list[dict[str, float]] = []
        self.loss_log = LossLog(processes, may_overflow=self.scaler.is_enabled())
        # What changes from step to step is a tensor, since a graph would keep a Python number as it was captured.
        self._lr_tensor = torch.zeros((), dtype=torch.float32, device=processes.device)
        self._ema_weight = torch.zeros((), dtype=torch.float32, device=processes.device)
        self._inputs = InputBuffers(processes.device)
        self._graphs: StepGraphs | None = None

    def _make_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.processes.device.type, enabled=self.settings.amp == "float16")

    def _stateful_parts(self) -> dict[str, Any]:
        """Returns the objects that have a state dict, by their keys in a checkpoint."""
        return {"model": self.model, "average": self.ema_model, "optimiser": self.optimiser, "scaler": self.scaler}

    def state_dict(self) -> dict[str, Any]:
        """Returns the best weights under "model", the state to resume from under "last", and the history."""
        self.loss_log.is_finite()  # brings the sums up to date
        self._set_optimiser_options(self.lr(), capturable=False)  # so that the checkpoint suits any device
        last = {name: part.state_dict() for name, part in self._stateful_parts().items()}
        last |= {"step": self.step, "sums": dict(self.loss_log.sums)}
        self.keep_latest_if_unscored()
        return {"model": self.best_weights, "last": last, "metrics": self.history}

    def keep_latest_if_unscored(self) -> None:
        """Takes the present averaged weights as the best, if there has been no validation yet."""
        if not self.history:
            self.best_weights = self._copy_ema_weights()

    @property
    def has_finished(self) -> bool:
        """Whether the last step is taken, or the patience has run out."""
        return has_finished(self.step, self.settings.steps, self.history, self.settings.patience)

    def load_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        last = checkpoint["last"]
        for name, part in self._stateful_parts().items():
            part.load_state_dict(last[name])
        self.step = last["step"]
        self.loss_log.sums = Counter(last["sums"])
        self.best_weights = checkpoint["model"]
        self.history = checkpoint["metrics"]

    def wrap_model(self) -> nn.Module:
        """Returns the module to call in a step, which shares the model's parameters.

        The module is distributed if there are several processes, and on a CPU it is scripted if possible. This also
        turns off the model's resizing in training.
        """
        self.model.transform.resize_in_training = False  # the batches come resized
        if self.settings.amp == "bfloat16" and not self.processes.on_gpu:
            speed_up_depthwise(self.model)
        # A script cannot tell that a BatchNorm is frozen, and would sync to keep the padding from it.
        module = self.model if self.processes.on_gpu else self._script_model()
        if self.processes.world_size > 1:
            return nn.parallel.DistributedDataParallel(module)
        if self.processes.on_gpu:
            with self.processes.select_device():
                self._graphs = StepGraphs(self.model, self.processes.device)
        return module

    def _script_model(self) -> nn.Module:
        try:
            scripted: nn.Module = torch.jit.script(self.model)
        except Exception as error:  # TorchScript raises errors of many classes
            first_line = str(error).strip().partition("\n")[0]
            self.processes.print(f"Training eagerly, since the model does not script: {first_line[:_MAX_CAUSE_LENGTH]}")
            return self.model
        return scripted

    def take_step(self, module: nn.Module, batch: Batch | PaddedBatch) -> None:
        """Trains on one batch with the result of `wrap_model`. On a GPU it takes a padded batch, and does not wait."""
        self._seed_step()
        self._lr_tensor.fill_(self.lr())
        self._ema_weight.fill_(1 / self._ema_span())
        if isinstance(batch, PaddedBatch):
            result = self._take_padded_step(module, batch)
        else:
            device = self.processes.device
            images = [image.to(device) for image in batch.images]
            targets = [{key: values.to(device) for key, values in target.items()} for target in batch.targets]
            result = self._update_weights(module, images, targets)
        self.step += 1
        self.loss_log.add(self.step, batch.paths, result)

    @property
    def has_graphs(self) -> bool:
        return self._graphs is not None

    def release_graphs(self) -> None:
        """Frees the graphs' memory. Any further steps are eager."""
        self._graphs = None

    def _seed_step(self) -> None:
        torch.manual_seed(hash((self.settings.seed, self.step, self.processes.rank)))

    def _take_padded_step(self, module: nn.Module, batch: PaddedBatch) -> StepResult:
        if self._graphs and not self._inputs.can_hold(batch):
            self._graphs.clear()
        images, targets = self._inputs.load(batch)
        update = functools.partial(self._update_weights, module, [images], [targets])
        if self._graphs is None:
            return update()
        try:
            result = self._graphs.run(tuple(input_shapes(batch).items()), update)
        except GraphError as error:
            self._give_up_graphs(str(error))
        else:
            if self._graphs.obstacle:
                self._give_up_graphs(self._graphs.obstacle)
            return result
        return self._retry(update)  # outside the handler, whose traceback holds the failed step's memory

    def _give_up_graphs(self, cause: str) -> None:
        self.release_graphs()
        self.processes.print(f"Training without CUDA graphs, since {cause[:_MAX_CAUSE_LENGTH]}")

    def _retry(self, update: Callable[[], StepResult]) -> StepResult:
        """Takes a step again that has stopped halfway."""
        self.optimiser.zero_grad()
        scaler_state = self.scaler.state_dict()
        self.scaler = self._make_scaler()  # the old one remembers how far the step had got
        self.scaler.load_state_dict(scaler_state)
        self._seed_step()
        return update()

    def _update_weights(self, module: nn.Module, images: list[Tensor], targets: list[Target]) -> StepResult:
        """Does all of a step's work on the device. It reads no tensor's values, so a graph can capture it."""
        # TorchScript's optimiser is off. It rewrites a graph after some calls, so a resumed run would round otherwise.
        with torch.jit.optimized_execution(False):
            losses = compute_losses(module, images, targets, self.settings.amp)
            loss_values = torch.stack(list(losses.values()))
            self.scaler.scale(loss_values.sum()).backward()
        self.scaler.unscale_(self.optimiser)
        grad_norm = nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        # The fused AdamW computes the same either way, but it must be `capturable` in a capture, and else it warns.
        is_capturing = self.processes.on_gpu and torch.cuda.is_current_stream_capturing()
        self._set_optimiser_options(self._lr_tensor, capturable=is_capturing)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        self._update_ema()
        return StepResult(list(losses), torch.cat([loss_values.detach(), grad_norm[None]]))

    def _set_optimiser_options(self, lr: float | Tensor, capturable: bool) -> None:
        for group in self.optimiser.param_groups:
            group["lr"] = lr
            group["capturable"] = capturable

    def record_validation(self, ap: Mapping[str, float]) -> dict[str, float]:
        """Adds the APs and the mean losses since the last validation to the history, and returns that record.

        Call `loss_log.check` before validating, so that every step has been read.
        """
        previous_step = self.history[-1]["step"] if self.history else 0
        losses = {name: total / (self.step - previous_step) for name, total in self.loss_log.sums.items()}
        record = {"step": self.step, "lr": self.lr(), "loss": sum(losses.values()), **losses, **ap}
        self.history.append(record)
        self.loss_log.sums = Counter()
        if self.best_record() is record:
            self.best_weights = self._copy_ema_weights()
        return record

    def best_record(self) -> dict[str, float]:
        """Returns the validation with the highest `score_of`. The latest wins a tie."""
        return max(reversed(self.history), key=score_of)

    def lr(self) -> float:
        """Returns the learning rate of the next step: a linear warm-up, times a cosine down to `FINAL_LR_SHARE`."""
        steps = self.settings.steps
        warmup_steps = min(max(steps / 10, 1), MAX_WARMUP_STEPS)
        warmup = min((self.step + 1) / warmup_steps, 1)
        cosine = (1 + math.cos(math.pi * self.step / steps)) / 2
        return self.settings.lr * warmup * (FINAL_LR_SHARE + (1 - FINAL_LR_SHARE) * cosine)

    def _ema_span(self) -> float:
        """Returns over how many steps the next step averages: about the last 5%, and `MAX_EMA_STEPS` at most."""
        return min(1 + self.step / 20, MAX_EMA_STEPS)

    @torch.no_grad()
    def _update_ema(self) -> None:
        averages = []
        currents = []
        for average, current in zip(_distinct_state(self.ema_model), _distinct_state(self.model), strict=True):
            if average.is_floating_point():
                averages.append(average)
                currents.append(current)
            else:  # a counter
                average.copy_(current)
        # With a tensor as its weight, `_foreach_lerp_` would launch a kernel for each tensor.
        changes = torch._foreach_sub(currents, averages)
        torch._foreach_mul_(changes, self._ema_weight)
        torch._foreach_add_(averages, changes)

    def _copy_ema_weights(self) -> dict[str, Tensor]:
        return {key: value.to("cpu", copy=True).contiguous() for key, value in self.ema_model.state_dict().items()}


def _make_optimiser(model: nn.Module, settings: Settings) -> torch.optim.AdamW:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = [parameter for parameter in parameters if parameter.dim() > 1]
    biases_and_norms = [parameter for parameter in parameters if parameter.dim() <= 1]
    groups = [{"params": weights, "weight_decay": WEIGHT_DECAY}, {"params": biases_and_norms, "weight_decay": 0.0}]
    if settings.optimiser == "muon":
        return Muon(groups, torch.bfloat16 if settings.amp == "bfloat16" else torch.float32)
    return torch.optim.AdamW(groups, fused=True)


def compute_losses(module: nn.Module, images: list[Tensor], targets: list[Target], amp: str) -> dict[str, Tensor]:
    """Runs a detector in the precision `amp`, and returns its losses in float32."""
    with torch.autocast(images[0].device.type, getattr(torch, amp), enabled=amp != "float32"):
        output = module(images, targets)
    losses = output if isinstance(output, dict) else output[0]  # a script returns a pair
    return {name: loss.float() for name, loss in losses.items()}


def _distinct_state(model: nn.Module) -> list[Tensor]:
    """Returns the tensors of a model's state dict. A tensor that has several keys is returned only once."""
    return list({id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}.values())
