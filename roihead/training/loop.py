"""The recipe: AdamW with a warm-up and a cosine, mixed precision, and a moving average of the weights."""

import copy
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from ..detector import Detector
from ..structures.annotations import KINDS
from .batches import Batches, Target
from .ranks import Ranks
from .run import Run, Settings

_VALIDATIONS = 10
_SAVE_SECONDS = 300
_WEIGHT_DECAY, MAX_GRAD_NORM = 0.05, 5.0


class Trainer:
    """Its state is all that a checkpoint needs to go on exactly. Random numbers follow from the seed and the step.

    Attributes:
        average: the model with the averaged weights, which is the one that is scored.
        best: its weights when they scored best.
        rows: the metrics at each validation.
    """

    def __init__(self, model: Detector, settings: Settings, ranks: Ranks) -> None:
        self.model, self.settings, self.ranks = model, settings, ranks
        self.average = copy.deepcopy(model).eval().requires_grad_(False)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [x for x in trained if x.dim() > 1], "weight_decay": _WEIGHT_DECAY},
            {"params": [x for x in trained if x.dim() <= 1], "weight_decay": 0.0},
        ]
        self.optimiser = torch.optim.AdamW(groups, fused=True)
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=settings.amp == "float16")
        self.step, self.best = 0, self._snapshot()
        self.rows: list[dict[str, float]] = []
        self.sums: Counter[str] = Counter()  # of the losses since the last validation

    def _parts(self) -> dict[str, Any]:
        return {"model": self.model, "average": self.average, "optimiser": self.optimiser, "scaler": self.scaler}

    def state(self) -> dict[str, Any]:
        last = {name: part.state_dict() for name, part in self._parts().items()}
        return {"model": self.best, "last": last | {"step": self.step, "sums": dict(self.sums)}, "metrics": self.rows}

    def load(self, stored: Mapping[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(stored["last"][name])
        self.best, self.rows = stored["model"], stored["metrics"]
        self.step, self.sums = stored["last"]["step"], Counter(stored["last"]["sums"])

    def _snapshot(self) -> dict[str, Tensor]:
        return {key: value.to("cpu", copy=True).contiguous() for key, value in self.average.state_dict().items()}

    def train(
        self,
        batches: Batches,
        workers: int,
        validate: Callable[[Detector], dict[str, float]],
        run: Run,
        notes: Mapping[str, Any],
    ) -> None:
        steps, ranks, runner = self.settings.steps, self.ranks, self._runner()
        stops = {math.ceil(steps * part / _VALIDATIONS) for part in range(1, _VALIDATIONS + 1)}
        stops = stops if steps >= 10 * _VALIDATIONS else {steps // 2, steps}

        def save() -> float:
            if ranks.own == 0:
                run.save(self.state() | dict(notes), self.rows)
            return time.monotonic()

        if ranks.own == 0:
            run.begin(self.settings, notes)
        saved = save()
        todo, pin = range(self.step, steps), ranks.device.type == "cuda"
        loader = DataLoader(batches, None, sampler=todo, num_workers=workers, pin_memory=pin)
        with tqdm(loader, "training", steps, initial=self.step, disable=True if ranks.own else None) as progress:
            for images, targets, files in progress:
                progress.set_postfix(loss=f"{self._step(runner, images, targets, files):.3f}", refresh=False)
                if self.step in stops:
                    self._record(validate(self.average))
                if self.step in stops or time.monotonic() > saved + _SAVE_SECONDS:
                    saved = save()

    def _runner(self) -> nn.Module:
        """It shares the model's parameters."""
        self.model.transform.resize_in_training = False  # the batches come resized
        runner: nn.Module = self.model
        try:
            runner = torch.jit.script(self.model)
        except Exception as error:  # TorchScript raises errors of many classes
            cause = str(error).strip().partition("\n")[0][:200]
            self.ranks.say(f"Training eagerly, since the model does not script: {cause}")
        return nn.parallel.DistributedDataParallel(runner) if self.ranks.count > 1 else runner

    def _step(self, runner: nn.Module, images: list[Tensor], targets: list[Target], files: list[str]) -> float:
        settings, device = self.settings, self.ranks.device
        torch.manual_seed(hash((settings.seed, self.step, self.ranks.own)))
        images = [image.to(device, non_blocking=True) for image in images]
        targets = [{key: value.to(device, non_blocking=True) for key, value in own.items()} for own in targets]
        # TorchScript rewrites a graph after its first calls, so a resumed run would round differently.
        with torch.jit.optimized_execution(False):
            with torch.autocast(device.type, getattr(torch, settings.amp), enabled=settings.amp != "float32"):
                result = runner(images, targets)
            losses: dict[str, Tensor] = result if isinstance(result, dict) else result[0]
            own = torch.stack([loss.float() for loss in losses.values()])
            self.optimiser.zero_grad()
            self.scaler.scale(own.sum()).backward()
        self.scaler.unscale_(self.optimiser)
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        means = self.ranks.mean(own.detach().clone()).tolist()
        if not math.isfinite(sum(means)) or not (self.scaler.is_enabled() or norm.isfinite()):
            self._stop(files, bool(own.isfinite().all()))
        for group in self.optimiser.param_groups:
            group["lr"] = self._rate()
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.step += 1
        self._update_average()
        self.sums.update(dict(zip(losses, means, strict=True)))
        return float(sum(means))

    def _stop(self, files: list[str], is_finite: bool) -> None:
        every = self.ranks.gather((files, is_finite))
        named = [path for paths, is_good in every for path in paths if not is_good or all(x[1] for x in every)]
        raise RuntimeError(
            f"the loss or its gradient is not finite at step {self.step + 1}, on {', '.join(named)}. The last good "
            "checkpoint is kept. Check those images' labels, or start again with a lower --lr"
        )

    def _rate(self) -> float:
        steps = self.settings.steps
        warmth = min((self.step + 1) / min(max(steps / 10, 1), 500), 1)
        return self.settings.lr * warmth * (0.01 + 0.99 * (1 + math.cos(math.pi * self.step / steps)) / 2)

    def _update_average(self) -> None:
        """It spans about the last twentieth of the steps so far, and 2,000 at most."""
        share = max(20 / (19 + self.step), 1 / 2000)
        for mean, value in zip(self.average.state_dict().values(), self.model.state_dict().values(), strict=True):
            mean.lerp_(value, share) if mean.is_floating_point() else mean.copy_(value)

    def _record(self, aps: dict[str, float]) -> None:
        count = self.step - (self.rows[-1]["step"] if self.rows else 0)
        losses = {name: total / count for name, total in self.sums.items()}
        self.rows.append({"step": self.step, "lr": self._rate(), "loss": sum(losses.values())} | losses | aps)
        self.sums = Counter()
        if self.best_row() is self.rows[-1]:
            self.best = self._snapshot()
        self.ranks.say(f"Step {self.step:,}: loss {self.rows[-1]['loss']:.3f}, {in_words(aps)}")

    def best_row(self) -> dict[str, float]:
        """By the sum of its APs. Of equals, the last."""
        return max(reversed(self.rows), key=lambda row: sum(row.get(kind, 0) for kind in KINDS))


def in_words(row: Mapping[str, float]) -> str:
    return ", ".join(f"{word} AP {row[kind]:.3f}" for kind, word in KINDS.items() if kind in row)
