"""What detectron2 and MMDetection detect with seeded weights. It needs no roihead, so their environments can run it.

    python tests/support/recordings.py SHARED_FOLDER tests/converters/recorded tests/converters/configs/NAME...

A recording holds the versions, the seed, each tensor's shape and gain, and the detections. It holds no weights: the
gains, which give each layer's output a set spread, turn the seed back into them.
"""

import gzip
import importlib
import json
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pycocotools.mask import encode

REAL_IMAGES = ("bccd/images/BloodImage_00000.jpg", "nuclei/images/c35e6e3ea39a.png")  # one shrinks, and one grows
_SPREADS = {"anchor_deltas": 0.3, "rpn_reg": 0.3, "cls_score": 1.5, "fc_cls": 1.5, "predictor": 3, "conv_logits": 3}


def read(path):
    return json.loads(gzip.decompress(Path(path).read_bytes()))


def pixels(name, shared=None):
    if name != "blobs":
        return np.array(Image.open(Path(shared, "data", name)).convert("RGB"))
    coarse = np.random.RandomState(0).randint(0, 256, (19, 11, 3), np.uint8)
    return coarse.repeat(37, 0).repeat(29, 1)


def seeded_weights(tensors, seed):
    state = {}
    for key, (shape, gain) in tensors.items():
        random = np.random.RandomState(zlib.crc32(key.encode()) ^ seed)
        if len(shape) > 1:  # with no mean, so that outputs follow what varies in the inputs
            values = random.standard_normal(shape)
            values = (values - values.mean(tuple(range(1, len(shape))), keepdims=True)) * gain
        elif key.endswith(("weight", "running_var")):
            values = random.uniform(0.5, 1.5, shape)
        else:
            values = random.normal(0, 0.1, shape)
        state[key] = torch.tensor(values, dtype=torch.int64 if "num_batches" in key else torch.float32)
    return state


def open_detectron2(config):
    """Like its siblings, it returns the library's model, its config, and its own way from RGB pixels to detections."""
    from detectron2.config import get_cfg
    from detectron2.engine import DefaultPredictor

    cfg = get_cfg()
    cfg.merge_from_file(str(config))
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", ""])
    predictor = DefaultPredictor(cfg)

    def detect(image):
        found = predictor(image[:, :, ::-1])["instances"]
        fields = {"boxes": found.pred_boxes.tensor, "scores": found.scores, "labels": found.pred_classes}
        return fields | {
            name: found.get(f"pred_{name}") for name in ("masks", "keypoints") if found.has(f"pred_{name}")
        }

    return predictor.model, cfg, detect


def open_mmdetection(config):
    from mmdet.apis import inference_detector, init_detector

    model = init_detector(str(config), device="cpu", palette="random")

    def detect(image):
        found = inference_detector(model, np.ascontiguousarray(image[:, :, ::-1])).pred_instances
        return {name.replace("bboxes", "boxes"): value for name, value in found.items()}

    return model, model.cfg, detect


def open_mmdetection2(config):
    from mmdet.apis import inference_detector, init_detector

    model = init_detector(str(config), device="cpu")

    def detect(image):
        found = inference_detector(model, np.ascontiguousarray(image[:, :, ::-1]))
        by_class, masks = found if isinstance(found, tuple) else (found, None)
        rows, labels = np.concatenate(by_class), np.repeat(range(len(by_class)), list(map(len, by_class)))
        fields = {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": labels}
        return fields | ({"masks": [mask for own in masks for mask in own]} if masks else {})

    return model, model.cfg, detect


def as_stored(found):
    masks = [encode(np.asfortranarray(mask, np.uint8)) for mask in found.get("masks", [])]
    stored = {
        name: np.asarray(value).astype(float).round(4).tolist() for name, value in found.items() if name != "masks"
    }
    return stored | ({"masks": [mask | {"counts": mask["counts"].decode()} for mask in masks]} if masks else {})


def record(config, shared, seed=0):
    library = "detectron2" if config.suffix == ".yaml" else "mmdet"
    versions = {name: importlib.import_module(name).__version__ for name in (library, "torch", "PIL")}
    if library == "mmdet":
        versions |= {name: importlib.import_module(name).__version__ for name in ("mmcv", "cv2")}
    opener = open_mmdetection2 if versions[library][0] == "2" else open_mmdetection
    model, _, detect = (open_detectron2 if library == "detectron2" else opener)(config)
    tensors = {key: [list(value.shape), 1] for key, value in model.state_dict().items()}
    model.load_state_dict(seeded_weights(tensors, seed))

    def calibrate(layer, inputs, output):
        hooks.pop(layer).remove()
        name = names[layer]
        tensors[f"{name}.weight"][1] = float(f"{_SPREADS.get(name.split('.')[-1], 1) / output.std():.3g}")
        layer.weight.data *= tensors[f"{name}.weight"][1]
        return layer(*inputs)

    kinds = torch.nn.Conv2d, torch.nn.ConvTranspose2d, torch.nn.Linear
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, kinds)}
    hooks = {layer: layer.register_forward_hook(calibrate) for layer in names}
    detect(pixels("blobs"))
    model.load_state_dict(seeded_weights(tensors, seed))
    detections = {name: as_stored(detect(pixels(name, shared))) for name in ("blobs", *REAL_IMAGES)}
    return {"config": config.name, "versions": versions, "seed": seed, "tensors": tensors, "detections": detections}


if __name__ == "__main__":
    shared, folder, *configs = map(Path, sys.argv[1:])
    for config in configs:
        text = json.dumps(record(config, shared), separators=",:")
        (folder / f"{config.stem}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
