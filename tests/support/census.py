"""Counts the two-stage box and mask detectors in a library's own configs that roihead loads, and lists the rest.

    python tests/support/census.py detectron2|mmdet PYTHON [CACHE.json]

PYTHON has the library, and tells each model's keys and shapes, which CACHE.json then keeps. A config counts if it loads
with those keys and shapes, but for tensors that change no detection, and detects in a small image.
"""

import collections
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch


def detectron2_models():
    """Yields each config's path, a text that identifies its model, and a function that builds the model."""
    from detectron2 import config, model_zoo, modeling

    root = Path(model_zoo.__file__).with_name("configs")
    for path in sorted([*root.rglob("*.yaml"), *root.rglob("*.py")]):
        if path.name.startswith("Base-") or "common" in path.relative_to(root).parts:
            continue
        if path.suffix == ".yaml":
            cfg = config.get_cfg()
            cfg.merge_from_file(str(path))
            cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", ""])
            if cfg.MODEL.META_ARCHITECTURE == "GeneralizedRCNN":
                yield path, str(cfg.MODEL), lambda cfg=cfg: modeling.build_model(cfg)
        elif "imagenet" not in path.name:
            model = config.LazyConfig.load(str(path)).model
            if model._target_.__name__ in ("GeneralizedRCNN", "MMDetDetector"):
                yield path, str(model), lambda model=model: config.instantiate(model)


def mmdet_models():
    """Yields what `detectron2_models` does. It leaves out trackers and panoptic models, which are for other tasks."""
    import mmdet
    from mmdet.registry import MODELS
    from mmengine import Config, init_default_scope

    init_default_scope("mmdet")
    for path in sorted(Path(mmdet.__file__).parent.glob(".mim/configs/[!_]*/**/*.py")):
        try:
            model = Config.fromfile(path, import_custom_modules=False).get("model", {})
        except Exception as error:
            print(f"MMDetection itself cannot read {path}: {error}", file=sys.stderr)
            continue
        if "roi_head" in str(model) and "tracker" not in model and "Panoptic" not in model.get("type", "Panoptic"):
            yield path, str(model), lambda model=model: MODELS.build(model)


def write_library_shapes(library, output):
    """Runs where the library is installed. Writes each config's model, and each model's keys and shapes."""
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)  # for SyncBN
    models = detectron2_models() if library == "detectron2" else mmdet_models()
    model_of_config = {}
    shapes_of_model = {}
    for path, model_text, build in models:
        model_of_config[str(path)] = model_text
        if model_text not in shapes_of_model:
            shapes_of_model[model_text] = state_dict_shapes(build)
    Path(output).write_text(json.dumps({"configs": model_of_config, "shapes": shapes_of_model}))


def state_dict_shapes(build):
    """Returns None if the library cannot build the model. The meta device is faster, but some models need values."""
    for device in ("meta", "cpu"):
        with contextlib.suppress(Exception), torch.device(device):
            return {key: list(value.shape) for key, value in build().state_dict().items()}
    return None


def find_obstacle(path, library_shapes, model_has_passed):
    """Returns what keeps a config from counting, or None."""
    from roihead.converters.builder import build
    from roihead.converters.keys import library_keys
    from roihead.converters.settings import UnsupportedSetting
    from roihead.models.configs import describe, read_config

    try:
        description = describe(path, read_config(path))
    except UnsupportedSetting as error:
        outermost_key = min(error.reasons, key=lambda key: key.count("."))
        return re.sub(r", but .*|'", "", error.reasons[outermost_key])
    if model_has_passed:
        return None

    model = build(description).eval()
    rules = description.checkpoint_keys
    keys = library_keys(model, rules.renames)
    ours = {(keys[key], tuple(value.shape)) for key, value in model.state_dict().items() if "num_batches" not in key}
    skipped = re.compile(f"num_batches|{rules.unused}")
    theirs = {
        (key, tuple(shape))
        for key, shape in (library_shapes or {}).items()
        if key not in rules.implied and not skipped.search(key)
    }
    if ours != theirs:
        return f"other keys or shapes: {sorted(ours ^ theirs)[:6]}"

    model.transform.min_size = [96]
    model.rpn.max_proposals = (8, 8)
    model.roi_heads.detections_per_img = 4
    with torch.no_grad():
        [detections] = model([torch.rand(3, 96, 128)], [{"proposals": torch.tensor([[5.0, 5, 60, 70]])}])
    assert detections["boxes"].shape[1] == 4
    return None


def configs_by_obstacle(library, python, cache=None):
    """Returns the configs' names by what keeps them from counting. Those that count are under None."""
    with tempfile.TemporaryDirectory() as folder:
        shapes_file = Path(cache or f"{folder}/shapes.json")
        if not shapes_file.exists():
            subprocess.run([python, "-I", "-W", "ignore", __file__, "--shapes", library, shapes_file], check=True)
        stored = json.loads(shapes_file.read_text())

    names_by_obstacle = collections.defaultdict(list)
    passed_models = set()
    for path, model_text in stored["configs"].items():
        obstacle = find_obstacle(Path(path), stored["shapes"][model_text], model_text in passed_models)
        names_by_obstacle[obstacle].append(Path(path).name)
        if obstacle is None:
            passed_models.add(model_text)
    return names_by_obstacle


def print_report(names_by_obstacle):
    total = sum(len(names) for names in names_by_obstacle.values())
    loading = len(names_by_obstacle.pop(None))
    print(f"{loading} of {total} load: {loading / total:.1%}\n\n| Configs | Cause | Such as |\n|---|---|---|")
    for obstacle, names in sorted(names_by_obstacle.items(), key=lambda item: -len(item[1])):
        print(f"| {len(names)} | `{obstacle}` | `{names[0]}` |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "--shapes":
        write_library_shapes(*sys.argv[2:])
    else:
        print_report(configs_by_obstacle(*sys.argv[1:]))
