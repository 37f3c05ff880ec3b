"""The recipe: AdamW with a warm-up and a cosine, mixed precision, and an exponential moving average of the weights."""

import copy
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..detector import Detector
from ..structures.annotation import IOU_TYPES
from .batches import Batch
from .config import Settings
from .processes import Processes

WEIGHT_DECAY = 0.05
MAX_GRAD_NORM = 5.0
MAX_WARMUP_STEPS = 500  # a shorter run warms up over 10% of its steps
FINAL_LR_SHARE = 0.01  # the last learning rate, as a share of the highest learning rate
MAX_EMA_STEPS = 2000
_MAX_CAUSE_LENGTH = 200  # how much of TorchScript's error message is printed


class Trainer:
    """Takes optimiser steps. Its state is all that a checkpoint needs to go on exactly.

    Random numbers follow from the seed and the step, so they have no state.

    Attributes:
        ema_model: a copy of the model with the averaged weights. Validation scores this copy.
        best_weights: the state dict of `ema_model` at its best validation.
        history: the step, learning rate, losses and APs at each validation.
    """

    def __init__(self, model: Detector, settings: Settings, processes: Processes) -> None:
        self.model = model
        self.settings = settings
        self.processes = processes
        self.ema_model = copy.deepcopy(model).eval().requires_grad_(False)
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        weights = [parameter for parameter in parameters if parameter.dim() > 1]
        biases_and_norms = [parameter for parameter in parameters if parameter.dim() <= 1]
        self.optimiser = torch.optim.AdamW(
            [{"params": weights, "weight_decay": WEIGHT_DECAY}, {"params": biases_and_norms, "weight_decay": 0.0}],
            fused=True,
        )
        self.scaler = torch.amp.GradScaler(processes.device.type, enabled=settings.amp == "float16")
        self.step = 0
        self.best_weights = self._copy_ema_weights()
        self.history: list[dict[str, float]] = []
        self._loss_sums: Counter[str] = Counter()  # each loss, summed since the last validation

    def _stateful_parts(self) -> dict[str, Any]:
        """Returns the objects that have a state dict, by their keys in a checkpoint."""
        return {"model": self.model, "average": self.ema_model, "optimiser": self.optimiser, "scaler": self.scaler}

    def state_dict(self) -> dict[str, Any]:
        """Returns the best weights under "model", the state to resume from under "last", and the history."""
        last = {name: part.state_dict() for name, part in self._stateful_parts().items()}
        last |= {"step": self.step, "sums": dict(self._loss_sums)}
        return {"model": self.best_weights, "last": last, "metrics": self.history}

    def load_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        last = checkpoint["last"]
        for name, part in self._stateful_parts().items():
            part.load_state_dict(last[name])
        self.step = last["step"]
        self._loss_sums = Counter(last["sums"])
        self.best_weights = checkpoint["model"]
        self.history = checkpoint["metrics"]

    def wrap_model(self) -> nn.Module:
        """Returns the module to call in a step, which shares the model's parameters.

        The module is scripted if possible, and distributed if there are several processes. This also turns off the
        model's resizing in training.
        """
        self.model.transform.resize_in_training = False  # the batches come resized
        module: nn.Module = self.model
        try:
            module = torch.jit.script(self.model)
        except Exception as error:  # TorchScript raises errors of many classes
            first_line = str(error).strip().partition("\n")[0]
            self.processes.print(f"Training eagerly, since the model does not script: {first_line[:_MAX_CAUSE_LENGTH]}")
        return nn.parallel.DistributedDataParallel(module) if self.processes.world_size > 1 else module

    def take_step(self, module: nn.Module, batch: Batch) -> float:
        """Trains on one batch with the result of `wrap_model`, and returns the loss."""
        device = self.processes.device
        amp = self.settings.amp
        torch.manual_seed(hash((self.settings.seed, self.step, self.processes.rank)))
        images = [image.to(device, non_blocking=True) for image in batch.images]
        targets = [
            {key: item.to(device, non_blocking=True) for key, item in target.items()} for target in batch.targets
        ]
        # TorchScript's optimiser is off. It rewrites a graph after some calls, so a resumed run would round otherwise.
        with torch.jit.optimized_execution(False):
            with torch.autocast(device.type, getattr(torch, amp), enabled=amp != "float32"):
                output = module(images, targets)
            losses: dict[str, Tensor] = output if isinstance(output, dict) else output[0]  # a script returns a pair
            loss_values = torch.stack([loss.float() for loss in losses.values()])
            self.optimiser.zero_grad()
            self.scaler.scale(loss_values.sum()).backward()
        self.scaler.unscale_(self.optimiser)
        grad_norm = nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        mean_losses = self.processes.mean(loss_values).tolist()
        has_usable_gradient = self.scaler.is_enabled() or grad_norm.isfinite()  # the scaler skips an overflow by itself
        if not math.isfinite(sum(mean_losses)) or not has_usable_gradient:
            self._stop_at_divergence(batch.paths, bool(loss_values.isfinite().all()))

        for group in self.optimiser.param_groups:
            group["lr"] = self._lr()
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.step += 1
        self._update_ema()
        self._loss_sums.update(dict(zip(losses, mean_losses, strict=True)))
        return float(sum(mean_losses))

    def record_validation(self, ap: Mapping[str, float]) -> dict[str, float]:
        """Adds the APs and the mean losses since the last validation to the history, and returns that record."""
        previous_step = self.history[-1]["step"] if self.history else 0
        losses = {name: total / (self.step - previous_step) for name, total in self._loss_sums.items()}
        record = {"step": self.step, "lr": self._lr(), "loss": sum(losses.values()), **losses, **ap}
        self.history.append(record)
        self._loss_sums = Counter()
        if self.best_record() is record:
            self.best_weights = self._copy_ema_weights()
        return record

    def best_record(self) -> dict[str, float]:
        """Returns the validation with the highest sum of APs. The latest wins a tie."""
        return max(reversed(self.history), key=lambda record: sum(record.get(name, 0) for name in IOU_TYPES))

    def _lr(self) -> float:
        """Returns the learning rate of the next step: a linear warm-up, times a cosine down to `FINAL_LR_SHARE`."""
        steps = self.settings.steps
        warmup_steps = min(max(steps / 10, 1), MAX_WARMUP_STEPS)
        warmup = min((self.step + 1) / warmup_steps, 1)
        cosine = (1 + math.cos(math.pi * self.step / steps)) / 2
        return self.settings.lr * warmup * (FINAL_LR_SHARE + (1 - FINAL_LR_SHARE) * cosine)

    @torch.no_grad()
    def _update_ema(self) -> None:
        """Averages over about the last 5% of the steps so far, and over `MAX_EMA_STEPS` at most."""
        span = min(1 + (self.step - 1) / 20, MAX_EMA_STEPS)
        averages = []
        currents = []
        for average, current in zip(_distinct_state(self.ema_model), _distinct_state(self.model), strict=True):
            if average.is_floating_point():
                averages.append(average)
                currents.append(current)
            else:  # a counter
                average.copy_(current)
        get_ema_multi_avg_fn(decay=1 - 1 / span)(averages, currents, self.step)

    def _copy_ema_weights(self) -> dict[str, Tensor]:
        return {key: value.to("cpu", copy=True).contiguous() for key, value in self.ema_model.state_dict().items()}

    def _stop_at_divergence(self, paths: list[str], is_loss_finite: bool) -> NoReturn:
        """Raises an error that names the suspect images.

        Those are the images of each process whose loss is not finite. If only the gradient is not finite, the images of
        all processes are suspect.
        """
        batches = self.processes.all_gather((paths, is_loss_finite))
        failed = [batch_paths for batch_paths, is_finite in batches if not is_finite]
        suspects = failed or [batch_paths for batch_paths, _ in batches]
        names = ", ".join(path for batch_paths in suspects for path in batch_paths)
        raise RuntimeError(
            f"the loss or its gradient is not finite at step {self.step + 1}, on {names}. The last good "
            "checkpoint is kept. Check those images' labels, or start again with a lower --lr"
        )


def _distinct_state(model: nn.Module) -> list[Tensor]:
    """Returns the tensors of a model's state dict. A tensor that has several keys is returned only once."""
    return list({id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}.values())
