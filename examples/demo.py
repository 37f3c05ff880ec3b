"""Draws a data set of shapes, and takes it through `roihead train`, `eval`, `detect` and `engine`.

Usage: python examples/demo.py [FOLDER]
"""

import argparse
import importlib.util
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

CLASSES = ["ellipse", "rectangle", "triangle"]
SIDE = 128


def draw_example(rng: random.Random, path: Path) -> None:
    """Draws one to four shapes, each in its own quarter of the image, and writes their boxes in YOLO's format."""
    image = Image.new("RGB", (SIDE, SIDE), tuple(rng.randrange(70) for _ in range(3)))
    pen = ImageDraw.Draw(image)
    lines = []
    for quarter in rng.sample(range(4), rng.randint(1, 4)):
        row, column = divmod(quarter, 2)
        width = rng.randint(22, 56)
        height = rng.randint(22, 56)
        x = column * SIDE // 2 + rng.randrange(SIDE // 2 - width)
        y = row * SIDE // 2 + rng.randrange(SIDE // 2 - height)
        right = x + width - 1
        bottom = y + height - 1
        shape = rng.choice(CLASSES)
        colour = tuple(rng.randrange(110, 256) for _ in range(3))
        if shape == "triangle":
            pen.polygon([(x, bottom), (right, bottom), (x + width // 2, y)], colour)
        elif shape == "ellipse":
            pen.ellipse((x, y, right, bottom), colour)
        else:
            pen.rectangle((x, y, right, bottom), colour)
        box = x + width / 2, y + height / 2, width, height
        numbers = " ".join(str(number / SIDE) for number in box)
        lines.append(f"{CLASSES.index(shape)} {numbers}")
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    path.with_suffix(".txt").write_text("\n".join(lines))


def small_model() -> object:
    """Returns a detector that trains from nothing in a minute, and so needs no download."""
    from torch import nn
    from torchvision.ops import Conv2dNormActivation

    from roihead import build_detector
    from roihead.head import BoxLayers, Sampler

    widths = [3, 16, 32, 48, 48]
    strides = [2, 2, 2, 1]
    body = nn.Sequential(*(Conv2dNormActivation(widths[i], widths[i + 1], stride=strides[i]) for i in range(4)))
    head: dict[str, Any] = {"box_head": BoxLayers(32 * 7 * 7, 128), "sampler": Sampler(48)}
    return build_detector(body, 4, width=32, min_size=SIDE, max_size=2 * SIDE, anchor_sizes=[28, 48], **head)


def roihead(*arguments: object) -> None:
    print(f"\n$ roihead {shlex.join(map(str, arguments))}", flush=True)
    subprocess.run([sys.executable, "-m", "roihead", *map(str, arguments)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="build/demo")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    data = arguments.folder / "shapes"
    rng = random.Random(0)
    for split, count in (("train", 500), ("val", 16)):
        for index in range(count):
            draw_example(rng, data / split / f"{index}.png")
    (data / "data.yaml").write_text(f"names: {CLASSES}\ntrain: train\nval: val\n")

    run = Path(tempfile.mkdtemp(prefix="run-", dir=arguments.folder))
    recipe = "--steps", arguments.steps, "--batch", 4, "--lr", 0.004
    roihead("train", data, "--model", f"{__file__}:small_model", *recipe, "-o", run)
    roihead("eval", run / "model.onnx", data, "-o", run / "evaluation")
    roihead("detect", run / "model.onnx", data / "val", "-o", run / "detections")
    if importlib.util.find_spec("tensorrt_rtx") and shutil.which("nvcc"):
        roihead("engine", run / "model.onnx", "--arch", 89, "-o", run / "model.engine")
    else:
        print("\nBuilt no engine, since that needs nvcc and the extra rtx")


if __name__ == "__main__":
    main()
