"""Trains an R-CNN on a COCO-format folder, which holds images/, train.json and val.json.

python examples/train.py DATA --model maskrcnn_resnet50_fpn --weights DEFAULT -o checkpoint.pth
torchrun --nproc-per-node 4 examples/train.py DATA ...
roihead export maskrcnn_resnet50_fpn --weights checkpoint.pth -o model.onnx
"""

import argparse
import os
import random
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from coco_folder import CocoFolder, Target, mirrored
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.ops import FrozenBatchNorm2d
from tqdm import tqdm

import roihead
from roihead._files import atomic_write, printable
from roihead.detector import Detector
from roihead.models.sources import read_source
from roihead.upgrades import UnsupportedFormatError

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Batches(Dataset[tuple[list[Tensor], list[Target]]]):
    """This process's batch for each step. It depends on the seed and the step alone, so a resumed run repeats it."""

    def __init__(self, data: CocoFolder, model: Detector, size: int, seed: int) -> None:
        self.data, self.size, self.seed = data, size, seed
        self.masks, self.keypoints = model.roi_heads.mask_head is not None, model.roi_heads.num_keypoints > 0

    def __getitem__(self, step: int) -> tuple[list[Tensor], list[Target]]:
        images, targets = [], []
        for drawn in range((step * WORLD + RANK) * self.size, (step * WORLD + RANK + 1) * self.size):
            epoch, place = divmod(drawn, len(self.data))
            index = int(
                torch.randperm(len(self.data), generator=torch.Generator().manual_seed(hash((self.seed, epoch))))[place]
            )
            image, target = self.data.image(index), self.data.target(index, self.masks, self.keypoints)
            if not self.keypoints and random.Random(f"{self.seed} {drawn}").random() < 0.5:
                image, target = mirrored(image, target)
            images.append(image)
            targets.append(target)
        return images, targets


def build(arguments: argparse.Namespace, data: CocoFolder) -> Detector:
    """A torchvision name gets predictors for this data's classes. A factory or a config must have the right ones."""
    classes = len(data.class_names)
    model, _ = read_source(arguments.model, arguments.weights)
    if arguments.model.isidentifier():
        fit_predictors(model.get_submodule("roi_heads"), classes, len(data.categories[0].get("keypoints", ())))
    detector = model if isinstance(model, Detector) else roihead.convert(model)
    if detector.roi_heads.num_classes != classes:
        raise ValueError(
            f"the model has {detector.roi_heads.num_classes} classes, and the data {classes} with the background"
        )
    return detector


def fit_predictors(heads: Any, classes: int, keypoints: int) -> None:
    if heads.box_predictor.cls_score.out_features != classes:
        heads.box_predictor = roihead.head.BoxPredictor(heads.box_predictor.cls_score.in_features, classes)
        if heads.has_mask():
            heads.mask_predictor = roihead.head.MaskPredictor(heads.mask_predictor.conv5_mask.in_channels, classes)
    if heads.has_keypoint() and keypoints not in (0, heads.keypoint_predictor.out_channels):
        heads.keypoint_predictor = roihead.head.KeypointPredictor(
            heads.keypoint_predictor.kps_score_lowres.in_channels, keypoints
        )


def train(model: Detector, data: CocoFolder, arguments: argparse.Namespace, device: torch.device) -> None:
    steps: int = arguments.steps
    optimiser = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], weight_decay=arguments.weight_decay
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, arguments.lr, total_steps=steps, pct_start=min(max(0.1, 2 / steps), 0.9)
    )
    scaler = torch.amp.GradScaler(device.type, enabled=arguments.amp == "float16")
    parts: dict[str, Any] = {"model": model, "optimiser": optimiser, "schedule": schedule, "scaler": scaler}
    # For `roihead export`, what a state dict does not hold.
    eps = next((layer.eps for layer in model.modules() if isinstance(layer, FrozenBatchNorm2d)), None)
    notes = {"roihead_format": 1, "class_names": data.class_names, "frozen_norm_eps": eps}
    if arguments.resume:
        checkpoint = torch.load(arguments.output, map_location="cpu", weights_only=True)
        if checkpoint.get("roihead_format", 1) != 1:
            raise UnsupportedFormatError(arguments.output, checkpoint["roihead_format"])
        if checkpoint["schedule"]["total_steps"] != steps:
            raise ValueError(f"{arguments.output} is from a run with --steps {checkpoint['schedule']['total_steps']}")
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    runner: nn.Module = model.train() if arguments.eager else torch.jit.script(model.train())  # they share parameters
    if WORLD > 1:
        runner = nn.parallel.DistributedDataParallel(runner)
    todo = range(schedule.last_epoch, min(steps, arguments.stop_after or steps))
    batches = DataLoader(
        Batches(data, model, arguments.batch, arguments.seed), None, sampler=todo, num_workers=arguments.workers
    )
    progress = tqdm(batches, "training", steps, initial=todo.start, disable=RANK > 0)
    for step, (images, targets) in enumerate(progress, start=todo.start + 1):
        torch.manual_seed(hash((arguments.seed, step, RANK)))
        targets = [{key: value.to(device) for key, value in target.items()} for target in targets]
        images = [image.to(device) for image in images]
        if arguments.max_objects:
            images, targets = ([part] for part in model.pad(images, targets, arguments.max_objects))
        with torch.autocast(device.type, getattr(torch, arguments.amp or "bfloat16"), enabled=bool(arguments.amp)):
            result = runner(images, targets)
        loss = torch.stack(list((result if arguments.eager else result[0]).values())).sum()
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(model.parameters(), 5.0, error_if_nonfinite=not scaler.is_enabled())
        scaler.step(optimiser)
        scaler.update()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        if RANK == 0 and (step % arguments.save_every == 0 or step == todo.stop):
            with atomic_write(arguments.output) as draft:
                torch.save({name: part.state_dict() for name, part in parts.items()} | notes, draft)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="fasterrcnn_resnet50_fpn", help="any MODEL that `roihead export` takes")
    parser.add_argument("--weights", help="to start from: a file, or DEFAULT for torchvision's published ones")
    parser.add_argument("-o", "--output", type=Path, default="checkpoint.pth")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint at --output")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--stop-after", type=int, metavar="STEP", help="stop early, as a job with a time limit must")
    parser.add_argument("--save-every", type=int, default=250, metavar="STEPS")
    parser.add_argument("--batch", type=int, default=1, help="images per step and process")
    parser.add_argument("--lr", type=float, default=6e-4, help="the peak of a one-cycle schedule, for AdamW")
    parser.add_argument("--weight-decay", type=float, default=0.05)
    parser.add_argument("--amp", choices=["float16", "bfloat16"], help="train under autocast")
    parser.add_argument("--max-objects", type=int, metavar="N", help="train on targets padded to N objects")
    parser.add_argument("--eager", action="store_true", help="do not train under torch.jit.script")
    parser.add_argument("--workers", type=int, default=0, help="processes that load images")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.steps < 3 or min(arguments.batch, arguments.save_every) < 1:
        parser.error("--steps must be at least 3, and --batch and --save-every at least 1")
    if arguments.output.exists() != arguments.resume:
        parser.error(
            f"{arguments.output} "
            + ("does not exist" if arguments.resume else "exists: pass --resume, or another --output")
        )
    return arguments


def main() -> None:
    arguments = parse_arguments()
    warnings.simplefilter("ignore", FutureWarning)  # torch calls TorchScript deprecated
    device = torch.device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    data = CocoFolder(arguments.data, "train")
    validation = CocoFolder(arguments.data, "val", data.categories)
    torch.manual_seed(arguments.seed)
    model = build(arguments, data).to(device)
    data.first_label = validation.first_label = 0 if model.roi_heads.background_last else 1
    data.as_detectron2 = validation.as_detectron2 = model.transform.rounding == "detectron2"

    if WORLD > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(model, data, arguments, device)
    if WORLD > 1:
        distributed.destroy_process_group()
    if RANK == 0:
        model.eval()
        scores = validation.average_precision(
            lambda images: model([images[0].to(device)]), lambda steps: tqdm(steps, "scoring")
        )
        print(", ".join(f"{name} AP {score:.3f}" for name, score in scores.items()))


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(printable(f"train.py: {error}"))
