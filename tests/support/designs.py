"""Checkpoints of the designed models, whose weights follow from their keys and so need not be stored."""

import hashlib
import json
import math
import zlib

import numpy as np
import torch

from roihead.export import load_model
from roihead.models.adapting import adapt_to_dataset
from roihead.models.sources import model_source
from roihead.models.spec import SPEC_KEY, ModelSpec

NAMES = ("nano", "small", "medium")
KINDS = {
    "boxes": {},
    "masks": {"masks": True},
    "keypoints": {"keypoints": 2},
    "all branches": {"masks": True, "keypoints": 2},
    "oriented": {"oriented": True, "anchor_elongations": [2.0]},
}
PINNED_KINDS = ("all branches", "oriented")


def noise(key, shape):
    """Returns numbers from -1 to 1. NumPy never changes the stream of a `RandomState`."""
    return torch.tensor(np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, tuple(shape))).float()


def weights_from_keys(model):
    weights = {}
    for key, value in model.state_dict().items():
        if not value.is_floating_point():
            weights[key] = value
        elif value.dim() > 1:
            gain = 0.3 if "bbox_pred" in key else 2
            weights[key] = gain * noise(key, value.shape) / math.sqrt(value[0].numel())
        else:
            weights[key] = 0.1 * noise(key, value.shape) + key.endswith(("weight", "running_var"))
    return weights


def write_checkpoint(path, name, kind):
    """Writes what `roihead export` reads of a run's checkpoint."""
    spec = {"source": name, "class_names": ["ell", "square"], "masks": False, "keypoints": 0, "detections": 20}
    spec |= {"aspect_ratios": [0.5, 1.0, 2.0], "size": (64, 128), "anchor": 16.0, "lowers_detections": True}
    spec |= KINDS[kind]
    model = adapt_to_dataset(model_source(name).architecture(ModelSpec(**spec), None), ModelSpec(**spec))
    torch.save({"model": weights_from_keys(model), "roihead_format": 3, SPEC_KEY: spec}, path)
    return path


@torch.no_grad()
def describe_checkpoint(path):
    """Returns a digest of the keys and shapes, and the best three detections on one image."""
    model = load_model(path)
    shapes = sorted((key, list(value.shape)) for key, value in model.state_dict().items())
    [detections] = model([noise("image", (3, 64, 96)).abs()])
    best = {name: values[:3].double() for name, values in detections.items()}
    if "masks" in best:
        best["masks"] = best["masks"].flatten(1).mean(1)
    return {
        "keys and shapes": hashlib.sha256(json.dumps(shapes).encode()).hexdigest(),
        "detections": {name: values.flatten().round(decimals=5).tolist() for name, values in best.items()},
    }


def write_pins(folder):
    """Records what each design's checkpoints give. Once a design is released, its record must not change."""
    folder.mkdir(exist_ok=True)
    draft = folder / "draft.pth"
    lines = []
    for name in NAMES:
        for kind in PINNED_KINDS:
            lines.append(f'"{name}, {kind}": {json.dumps(describe_checkpoint(write_checkpoint(draft, name, kind)))}')
    draft.unlink()
    (folder / "designs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
