"""Counts the two-stage box and mask detectors in a library's own configs that roihead loads, and lists the rest.

    python tests/support/census.py detectron2|mmdet PYTHON [CACHE.json]

PYTHON has the library, and tells each model's keys and shapes, which CACHE.json then keeps. A config counts if it loads
with those keys and shapes, but for tensors that change no detection, and detects in a small image.
"""

import collections
import json
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch


def of_detectron2():
    """Like its sibling, it yields each config's path, a text that tells its model apart, and a way to build that."""
    from detectron2 import config, model_zoo, modeling

    root = Path(model_zoo.__file__).with_name("configs")
    for path in sorted([*root.rglob("*.yaml"), *root.rglob("*.py")]):
        if path.name.startswith("Base-") or "common" in path.relative_to(root).parts:
            continue
        if path.suffix == ".yaml":
            (cfg := config.get_cfg()).merge_from_file(str(path))
            cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", ""])
            if cfg.MODEL.META_ARCHITECTURE == "GeneralizedRCNN":
                yield path, str(cfg.MODEL), lambda cfg=cfg: modeling.build_model(cfg)
        elif "imagenet" not in path.name:
            model = config.LazyConfig.load(str(path)).model
            if model._target_.__name__ in ("GeneralizedRCNN", "MMDetDetector"):
                yield path, str(model), lambda model=model: config.instantiate(model)


def of_mmdet():
    """Trackers and panoptic models are for other tasks."""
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


def tell(library, output):
    shapes, rows = {}, {}
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )  # for SyncBN
    for path, text, build in globals()[f"of_{library}"]():
        for device in ("meta", "cpu") * (text not in shapes):
            try:
                with torch.device(device):
                    shapes[text] = {key: list(value.shape) for key, value in build().state_dict().items()}
                break
            except Exception:
                shapes[text] = None
        rows[str(path)] = text
    Path(output).write_text(json.dumps({"configs": rows, "shapes": shapes}))


def obstacle(path, shapes, has_run):
    """What keeps a config from counting, if anything."""
    from roihead.converters.builder import build, stored_keys
    from roihead.converters.settings import UnsupportedSetting
    from roihead.models.configs import describe, read_config

    try:
        description = describe(path, read_config(path))
    except UnsupportedSetting as error:
        first = min(error.reasons.values(), key=lambda reason: reason.partition(" ")[0].count("."))
        return re.sub(r", but .*|'", "", first)
    if has_run:
        return None
    model = build(description).eval()
    keys, state = stored_keys(model, description.renames), model.state_dict()
    ours = {keys[key]: list(value.shape) for key, value in state.items() if "num_batches" not in key}
    skipped = re.compile(f"num_batches|{description.unused}")
    theirs = {k: v for k, v in (shapes or {}).items() if k not in description.implied and not skipped.search(k)}
    if ours != theirs:
        return f"other keys or shapes: {sorted({*map(str, ours.items())} ^ {*map(str, theirs.items())})[:6]}"
    model.transform.min_size, model.rpn.max_proposals = [96], (8, 8)
    model.roi_heads.detections_per_img = 4
    with torch.no_grad():
        [found] = model([torch.rand(3, 96, 128)], [{"proposals": torch.tensor([[5.0, 5, 60, 70]])}])
    assert found["boxes"].shape[1] == 4
    return None


def count(library, python, cache=None):
    """The configs by what keeps them from counting."""
    with tempfile.TemporaryDirectory() as folder:
        if not (told := Path(cache or f"{folder}/told.json")).exists():
            subprocess.run([python, "-I", "-W", "ignore", __file__, "--tell", library, told], check=True)
        stored = json.loads(told.read_text())
    causes, passed = collections.defaultdict(list), set()
    for path, text in stored["configs"].items():
        causes[cause := obstacle(Path(path), stored["shapes"][text], text in passed)].append(Path(path).name)
        passed |= set() if cause else {text}
    return causes


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "--tell":
        tell(*sys.argv[2:])
    else:
        causes = count(*sys.argv[1:])
        total, good = sum(map(len, causes.values())), len(causes.pop(None))
        print(f"{good} of {total} load: {good / total:.1%}\n\n| Configs | Cause | Such as |\n|---|---|---|")
        for cause, names in sorted(causes.items(), key=lambda item: -len(item[1])):
            print(f"| {len(names)} | `{cause}` | `{names[0]}` |")
