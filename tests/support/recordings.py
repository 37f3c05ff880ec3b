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
# The standard deviation of the output of layers with these names. For any other layer it is 1.
_SPREADS = {"anchor_deltas": 0.3, "rpn_reg": 0.3, "cls_score": 1.5, "fc_cls": 1.5, "predictor": 3, "conv_logits": 3}
_SPREADS |= dict.fromkeys(
    ["conv2_offset", "query_conv", "key_conv", "appr_geom_fc_x", "appr_geom_fc_y", "proj_conv"], 0.3
)


def read(path):
    return json.loads(gzip.decompress(Path(path).read_bytes()))


def first_image(config):
    """Returns the name of a config's synthetic image. MMRotate needs one whose two sides are resized alike."""
    return "even blobs" if config.startswith("mmrotate") else "blobs"


def pixels(name, shared=None):
    if name == "even blobs":
        return pixels("blobs")[:700, :315]
    if name != "blobs":
        return np.array(Image.open(Path(shared, "data", name)).convert("RGB"))
    coarse = np.random.RandomState(0).randint(0, 256, (19, 11, 3), np.uint8)
    return coarse.repeat(37, 0).repeat(29, 1)


def proposals(image):
    """Returns boxes for a model with no RPN. Some pass the image's edge."""
    random = np.random.RandomState(0)
    size = image.shape[1::-1]
    corners = random.uniform(0, 0.8, (60, 2)) * size
    return np.hstack([corners, corners + random.uniform(0.05, 0.5, (60, 2)) * size]).astype(np.float32)


def seeded_weights(tensors, seed):
    state = {}
    for key, (shape, gain) in tensors.items():
        random = np.random.RandomState(zlib.crc32(key.encode()) ^ seed)
        if np.prod(shape[1:]) > 1:  # with no mean, so that outputs follow what varies in the inputs
            values = random.standard_normal(shape)
            values = values - values.mean(tuple(range(1, len(shape))), keepdims=True)
        elif key.endswith(("weight", "running_var", "gamma")):
            values = random.uniform(0.5, 1.5, shape)
        else:
            values = random.normal(0, 0.1, shape)
        state[key] = torch.tensor(values * gain, dtype=torch.int64 if "num_batches" in key else torch.float32)
    return state


def open_detectron2(config):
    """Returns the library's model, its config, and a function that detects in RGB pixels as the library does."""
    from detectron2 import structures
    from detectron2.config import LazyConfig, get_cfg, instantiate
    from detectron2.data import detection_utils, transforms
    from detectron2.engine import DefaultPredictor

    if config.suffix == ".py":
        cfg = LazyConfig.load(str(config))
        mapper = cfg.dataloader.test.mapper
        model = instantiate(cfg.model).eval()
        resize = instantiate(mapper.augmentations[0])
        order = mapper.image_format
    else:
        cfg = get_cfg()
        if "point_rend" in config.name:
            importlib.import_module("detectron2.projects.point_rend").add_pointrend_config(cfg)
        cfg.merge_from_file(str(config))
        cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", ""])
        predictor = DefaultPredictor(cfg)
        model = predictor.model
        resize = predictor.aug
        order = predictor.input_format

    @torch.no_grad()
    def detect(image):
        change = resize.get_transform(image)
        pixels = change.apply_image(image[:, :, :: -1 if order == "BGR" else 1]).astype("float32")
        inputs = {"image": torch.tensor(pixels).permute(2, 0, 1), "height": image.shape[0], "width": image.shape[1]}
        if model.proposal_generator is None:
            inputs |= {"proposal_boxes": proposals(image), "proposal_objectness_logits": np.zeros(60)}
            inputs |= {"proposal_bbox_mode": structures.BoxMode.XYXY_ABS}
            changes = transforms.TransformList([change])
            detection_utils.transform_proposals(inputs, pixels.shape[:2], changes, proposal_topk=60)
        result = model([inputs])[0]["instances"]
        fields = {"boxes": result.pred_boxes.tensor, "scores": result.scores, "labels": result.pred_classes}
        return fields | {
            name: result.get(f"pred_{name}") for name in ("masks", "keypoints") if result.has(f"pred_{name}")
        }

    return model, cfg, detect


def _deform_roi_pool(maps, rois, offset, size, scale, ratio, gamma):
    """mmcv has that kernel only for a GPU. This moves each bin, and pools it with mmcv's RoIAlign."""
    from mmcv.ops import roi_align

    cells = torch.stack(torch.meshgrid(torch.arange(size[1]), torch.arange(size[0]), indexing="xy"))
    start = rois[:, 1:3, None, None]
    sides = (rois[:, 3:] - rois[:, 1:3])[:, :, None, None]
    step = sides / torch.tensor(size[::-1])[:, None, None]
    low = start + cells * step + (0 if offset is None else gamma * sides * offset)
    bins = torch.cat([rois[:, :1, None, None].expand_as(low[:, :1]), low, low + step], 1).permute(0, 2, 3, 1)
    pooled = roi_align(maps, bins.reshape(-1, 5).contiguous(), 1, scale, ratio)
    return pooled.view(len(rois), *size, -1).permute(0, 3, 1, 2).contiguous()


def open_mmdetection(config):
    from mmdet.apis import inference_detector, init_detector
    from mmengine.structures import InstanceData

    sys.modules["mmcv.ops.deform_roi_pool"].deform_roi_pool = _deform_roi_pool
    if "convnext" in config.name:
        importlib.import_module("mmpretrain.models")
    model = init_detector(str(config), device="cpu", palette="random")

    def detect(image):
        def add_proposals(_, __, data):
            [sample] = data["data_samples"]
            boxes = np.minimum(proposals(image) * np.tile(sample.scale_factor, 2), np.tile(sample.img_shape[::-1], 2))
            sample.proposals = InstanceData(bboxes=torch.tensor(boxes).float())

        hook = model.data_preprocessor.register_forward_hook((lambda *_: None) if model.with_rpn else add_proposals)
        with hook:
            result = inference_detector(model, np.ascontiguousarray(image[:, :, ::-1])).pred_instances
        return {name.replace("bboxes", "boxes"): value for name, value in result.items()}

    return model, model.cfg, detect


def open_mmdetection2(config):
    from mmdet.apis import inference_detector, init_detector

    is_rotated = config.name.startswith("mmrotate")
    if is_rotated:
        importlib.import_module("mmrotate.models")
        importlib.import_module("mmrotate.datasets")
    model = init_detector(str(config), device="cpu")

    def detect(image):
        result = inference_detector(model, np.ascontiguousarray(image[:, :, ::-1]))
        by_class, masks = result if isinstance(result, tuple) else (result, None)
        scored_boxes = np.concatenate(by_class)
        labels = np.repeat(range(len(by_class)), list(map(len, by_class)))
        fields = {
            "boxes": scored_boxes[:, :-1] * ([1, 1, 1, 1, -180 / np.pi] if is_rotated else 1),
            "scores": scored_boxes[:, -1],
            "labels": labels,
        }
        return fields | ({"masks": [mask for class_masks in masks for mask in class_masks]} if masks else {})

    return model, model.cfg, detect


def as_stored(result):
    masks = [encode(np.asfortranarray(mask, np.uint8)) for mask in result.get("masks", [])]
    stored = {
        name: np.asarray(value).astype(float).round(4).tolist() for name, value in result.items() if name != "masks"
    }
    return stored | ({"masks": [mask | {"counts": mask["counts"].decode()} for mask in masks]} if masks else {})


def record(config, shared, seed=0):
    library = "detectron2" if config.name.startswith("detectron2") else "mmdet"
    versions = {name: importlib.import_module(name).__version__ for name in (library, "torch", "PIL")}
    open_model = open_detectron2
    if library == "mmdet":
        packages = ["mmcv", "cv2"]
        if config.name.startswith("mmrotate"):
            packages.append("mmrotate")
        versions |= {name: importlib.import_module(name).__version__ for name in packages}
        open_model = open_mmdetection2 if versions["mmdet"].startswith("2") else open_mmdetection
    model, _, detect = open_model(config)
    small = "weight_beta", "weight_diff"  # which are added to standardised weights
    tensors = {
        key: [list(value.shape), 0.01 if key.endswith(small) else 1] for key, value in model.state_dict().items()
    }

    def load():
        indices = {key: value for key, value in model.state_dict().items() if key.endswith("_index")}
        model.load_state_dict(seeded_weights(tensors, seed) | indices)

    def calibrate(layer, inputs, output):
        hooks.pop(layer).remove()
        name = names[layer]
        weight = "weight_gamma" if hasattr(layer, "weight_gamma") else "weight"
        spread = output[0].std() if isinstance(output, list) else output.std()
        wanted_spread = _SPREADS.get(name.split(".")[-1], 1)
        gain = float(f"{wanted_spread / spread:.3g}")
        tensors[f"{name}.{weight}"][1] = gain
        getattr(layer, weight).data *= gain
        return layer(*inputs)

    load()
    shapes = {layer: getattr(getattr(layer, "weight", None), "shape", ()) for layer in model.modules()}
    names = {layer: name for name, layer in model.named_modules() if np.prod(shapes[layer][1:]) > 1}
    hooks = {layer: layer.register_forward_hook(calibrate) for layer in names}
    detect(pixels("blobs"))
    load()
    detections = {name: as_stored(detect(pixels(name, shared))) for name in (first_image(config.name), *REAL_IMAGES)}
    return {"config": config.name, "versions": versions, "seed": seed, "tensors": tensors, "detections": detections}


if __name__ == "__main__":
    shared, folder, *configs = map(Path, sys.argv[1:])
    for config in configs:
        text = json.dumps(record(config, shared), separators=",:")
        (folder / f"{config.stem}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
