"""A model that `roihead.save` stored, which every later release must open. Running this wrote the files."""

from pathlib import Path

import safetensors.torch
import torch
from support.models import tiny_mask_detector

import roihead

MODEL = Path(__file__).parents[1] / "release" / "modules_1" / "model.safetensors"
DETECTIONS = MODEL.with_name("detections.safetensors")


def detect(model):
    image = (torch.arange(3 * 48 * 64) ** 2 % 101 / 100).view(3, 48, 64)
    with torch.no_grad():
        return model.eval()([image])[0]


if __name__ == "__main__":
    detector = roihead.convert(tiny_mask_detector(box_detections_per_img=2))
    MODEL.parent.mkdir(exist_ok=True)
    roihead.save(detector, MODEL)
    safetensors.torch.save_file({name: values.contiguous() for name, values in detect(detector).items()}, DETECTIONS)
