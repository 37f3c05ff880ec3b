"""Draws a data set of shapes, trains a scripted Faster R-CNN on it, exports it, runs it, and builds an engine.

Usage: python examples/demo.py [FOLDER]
"""

import argparse
import random
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign, box_iou
from torchvision.transforms.functional import to_tensor

import roihead

CLASSES = ["background", "ellipse", "rectangle", "triangle"]
SIDE = 128


def draw_example(rng: random.Random) -> tuple[Image.Image, dict[str, Tensor]]:
    """One to four shapes, each in its own quarter of the image."""
    image = Image.new("RGB", (SIDE, SIDE), tuple(rng.randrange(70) for _ in range(3)))
    pen, boxes, labels = ImageDraw.Draw(image), [], []
    for quarter in rng.sample(range(4), rng.randint(1, 4)):
        width, height = rng.randint(22, 56), rng.randint(22, 56)
        x = quarter % 2 * SIDE // 2 + rng.randrange(SIDE // 2 - width)
        y = quarter // 2 * SIDE // 2 + rng.randrange(SIDE // 2 - height)
        shape, colour = rng.choice(CLASSES[1:]), tuple(rng.randrange(110, 256) for _ in range(3))
        if shape == "triangle":
            pen.polygon([(x, y + height), (x + width, y + height), (x + width // 2, y)], colour)
        else:
            getattr(pen, shape)((x, y, x + width, y + height), colour)
        boxes.append([x, y, x + width + 1, y + height + 1])
        labels.append(CLASSES.index(shape))
    return image, {"boxes": torch.tensor(boxes, dtype=torch.float32), "labels": torch.tensor(labels)}


def stock_model() -> Any:
    """A small Faster R-CNN, made of torchvision's own parts."""
    widths = [3, 16, 32, 48, 64]
    body = nn.Sequential(*(Conv2dNormActivation(widths[i], widths[i + 1], stride=2) for i in range(4)))
    return FasterRCNN(
        BackboneWithFPN(body, {"2": "0", "3": "1"}, widths[3:], 32),
        min_size=SIDE,
        max_size=2 * SIDE,
        rpn_anchor_generator=AnchorGenerator(((28,), (48,), (80,)), ((0.5, 1.0, 2.0),) * 3),
        rpn_post_nms_top_n_train=100,
        rpn_post_nms_top_n_test=50,
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 7, 2, canonical_scale=56),
        box_head=TwoMLPHead(32 * 7 * 7, 128),
        box_predictor=FastRCNNPredictor(128, len(CLASSES)),
        box_batch_size_per_image=48,
        box_score_thresh=0.5,
        box_nms_thresh=0.3,
    )


def train(model: nn.Module, steps: int, rng: random.Random) -> None:
    scripted = torch.jit.script(model.train())  # it shares the model's parameters
    optimiser = torch.optim.AdamW(scripted.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps)
    start = time.perf_counter()
    for step in range(1, steps + 1):
        examples = [draw_example(rng) for _ in range(4)]
        losses, _ = scripted([to_tensor(image) for image, _ in examples], [target for _, target in examples])
        loss = torch.stack(list(losses.values())).sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"  step {step} of {steps}, loss {loss.item():.3f}, {time.perf_counter() - start:.0f} s", flush=True)


def count_found(found: dict[str, Any], target: dict[str, Tensor]) -> int:
    overlaps = box_iou(target["boxes"], torch.from_numpy(found["boxes"])) > 0.5
    return int((overlaps & (target["labels"][:, None] == torch.from_numpy(found["labels"]))).any(1).sum())


def save_picture(images: list[Image.Image], detections: list[dict[str, Any]], path: Path) -> None:
    side = 2 * SIDE
    sheet = Image.new("RGB", (side * len(images), side))
    for index, (image, found) in enumerate(zip(images, detections, strict=True)):
        tile = image.resize((side, side))
        pen = ImageDraw.Draw(tile)
        for box, label, score in zip(2 * found["boxes"], found["labels"], found["scores"], strict=True):
            pen.rectangle(box.tolist(), outline="white", width=2)
            pen.text((box[0] + 4, box[1] + 2), f"{CLASSES[label]} {score:.2f}", stroke_width=2, stroke_fill="black")
        sheet.paste(tile, (side * index, 0))
    sheet.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="build/demo")
    parser.add_argument("--steps", type=int, default=1500)
    arguments = parser.parse_args()
    folder: Path = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", FutureWarning)  # torch calls TorchScript deprecated
    torch.manual_seed(0)
    rng = random.Random(0)

    print("Training under torch.jit.script")
    model = roihead.convert(stock_model())
    train(model, arguments.steps, rng)

    print(f"Exporting {folder / 'shapes.onnx'}")
    roihead.export.export_onnx(model, folder / "shapes.onnx", class_names=CLASSES)
    images, targets = zip(*(draw_example(rng) for _ in range(32)), strict=True)
    detections = roihead.export.Predictor(folder / "shapes.onnx")([np.asarray(image) for image in images])
    found, total = sum(map(count_found, detections, targets)), sum(len(target["labels"]) for target in targets)
    print(f"ONNX Runtime found {found} of {total} shapes in new images")
    save_picture(list(images[:4]), detections[:4], folder / "detections.png")
    print(f"Saved {folder / 'detections.png'}")

    try:
        roihead.export.load_tensorrt("tensorrt_rtx")
    except (ImportError, RuntimeError) as error:
        print(f"Built no engine: {error}")
    else:
        roihead.export.build_engine(folder / "shapes.onnx", folder / "shapes.engine", arch=89)
        print(f"Built {folder / 'shapes.engine'} with TensorRT-RTX, for compute capability 8.9")


if __name__ == "__main__":
    main()
