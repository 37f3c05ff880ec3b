"""Configs and checkpoints of detectron2 and MMDetection, as their users have them."""

import os
import pickle

import numpy as np
import pytest
import torch
import yaml
from mmengine.config import Config
from support.commands import run
from support.library_cases import CONFIGS, assert_as_recorded, config_of, config_with, detector_on_bytes, weights_of

from roihead.converters.detectron2.yaml_file import read_yaml_config
from roihead.converters.mmdetection.embedded_config import read_embedded_config
from roihead.converters.mmdetection.python_file import read_python_config
from roihead.export import load_model
from roihead.models.configs import from_config
from roihead.models.sources import model_source
from roihead.ops.presets import DETECTRON2, MMDETECTION

D2 = "detectron2_mask"
MM = "mmdetection_mask"
MM2 = "mmdetection2_cascade"


def build(config, name=MM):
    model, _class_names = from_config(config_of(name), config, None)
    return model


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        (D2, "MODEL.META_ARCHITECTURE", "RetinaNet"),
        (D2, "MODEL.FPN.FUSE_TYPE", "avg"),
        (D2, "MODEL.ROI_MASK_HEAD.POOLER_TYPE", "ROIPool"),
        (D2, "MODEL.ROI_HEADS.SCORE_THRES_TEST", 0.5),
        (D2, "MODEL.ROI_HEADS.NUM_CLASSES", "three"),
        (D2, "MODEL.ROI_HEADS.IN_FEATURES", ["p2", "p4"]),
        (D2, "MODEL.ANCHOR_GENERATOR.SIZES", [[32], [64]]),
        (D2, "MODEL.POINT_HEAD", {"FC_DIM": 256}),
        (D2, "MODEL.RPN", 3),
        (D2, "INPUT.FORMAT", "YUV-BT.601"),
        (D2, "TEST.AUG.ENABLED", True),
        (MM, "model.backbone.dcn.type", "DCNv3"),
        (MM, "model.backbone.type", "mine.ResNet"),
        (MM, "model.neck.act_cfg", {"type": "ReLU"}),
        (MM, "model.neck.upsample_cfg.scale_factor", 2),
        (MM, "model.data_preprocessor.pad_value", 114),
        (MM, "model.rpn_head.anchor_generator.centers", [[1, 1]] * 5),
        (MM, "model.rpn_head.loss_cls.use_sigmoid", False),
        (MM, "model.roi_head.bbox_head.loss_cls.type", "EQLV2Loss"),
        (MM, "model.roi_head.bbox_roi_extractor.roi_layer.pool_mode", "max"),
        (MM, "model.roi_head.mask_head.upsample_cfg.type", "carafe"),
        (MM, "model.test_cfg.rcnn.nms.type", "nms_match"),
        (MM, "model.test_cfg.rcnn.max_per_img", -1),
        (MM, "test_dataloader.dataset.pipeline.1.interpolation", "bicubic"),
        (MM, "test_dataloader.dataset.pipeline.2.type", "Pad"),
        (MM2, "data.test.pipeline.1.flip", True),
        (MM2, "data.test.pipeline.1.img_scale", [(400, 320), (800, 640)]),
        (MM2, "data.test.pipeline.1.transforms.3.size", (512, 512)),
        (MM2, "model.roi_head.bbox_head.1.num_classes", 4),
    ],
)
def test_a_setting_that_would_change_the_result_is_refused_by_its_key(name, key, value):
    with pytest.raises(ValueError, match=rf"\s{key} is .*, but "):
        build(config_with(name, {key: value}), name)


def test_the_names_of_early_mmdetection_2(tmp_path):
    config = read_python_config(config_of(MM2))
    del config["model"]["test_cfg"]
    config["test_cfg"] = {
        "rpn": {"nms_across_levels": False, "nms_pre": 9, "nms_post": 8, "max_num": 8, "nms_thr": 0.6},
        "rcnn": {"score_thr": 0.2, "nms": {"type": "nms", "iou_thr": 0.3}, "max_per_img": 7},
    }
    config["model"]["roi_head"]["mask_roi_extractor"]["roi_layer"] = {
        "type": "RoIAlign",
        "out_size": 4,
        "sample_num": 3,
    }
    model = build(config)
    assert (model.rpn.max_proposals[1], model.rpn.nms_thresh, model.roi_heads.nms_thresh) == (8, 0.6, 0.3)
    assert (model.roi_heads.mask_roi_pool.output_size, model.roi_heads.mask_roi_pool.sampling_ratio) == ([4, 4], 3)


def test_a_preprocessor_beside_the_model_in_a_config_saved_on_windows(tmp_path):
    for path in CONFIGS.glob("*.py"):
        (tmp_path / path.name).write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    config = read_python_config(tmp_path / config_of(MM).name)
    assert config == read_python_config(config_of(MM))
    expected = build(config).transform
    config["data_preprocessor"] = config["model"].pop("data_preprocessor")
    moved = build(config).transform
    image = torch.rand(3, 40, 50)
    torch.testing.assert_close(moved([image]), expected([image]))
    config["data_preprocessor"]["pad_value"] = 114
    with pytest.raises(ValueError, match="pad_value"):
        build(config)


def test_a_stored_config_with_keys_that_are_no_identifiers():
    values = {"optim_wrapper": {"custom_keys": {"backbone.layer1": {"lr_mult": 0.1}}}}
    assert read_embedded_config({"cfg": Config(values).pretty_text}, "m.pth") == values


def test_a_config_that_imports_its_types_and_its_base(tmp_path):
    (tmp_path / "parent.py").write_text("\n".join(f"{k} = {v}" for k, v in read_python_config(config_of(MM)).items()))
    (tmp_path / "child.py").write_text(
        "from mmengine.config import read_base\nfrom mmdet.models.backbones.resnext import ResNeXt\n"
        "with read_base():\n    from .parent import *\nmodel['backbone'].update(type=ResNeXt, groups=2)\n"
    )
    assert load_model(tmp_path / "child.py", "none").backbone.body.layer1[0].conv2.groups == 2


class CfgNode(dict):
    pass


@pytest.mark.parametrize("dump", [yaml.safe_dump, lambda config: yaml.dump(CfgNode(config))])
def test_a_yaml_config_dumped_whole_and_saved_on_windows(tmp_path, dump):
    config = read_yaml_config(config_of(D2))
    (tmp_path / "c.yaml").write_text(dump(config), encoding="utf-8-sig", newline="\r\n")
    assert yaml.safe_dump(read_yaml_config(tmp_path / "c.yaml")) == yaml.safe_dump(config)


@pytest.mark.parametrize(("protocol", "order"), [(2, "C"), (4, "F"), (5, "C"), (5, "F")])
def test_the_model_zoos_pickles(tmp_path, protocol, order):
    arrays = {key: np.asarray(value, order=order) for key, value in weights_of(D2).items()}
    arrays["pixel_mean"] = np.array([103.53, 116.28, 123.675]).reshape(3, 1, 1)
    arrays["pixel_std"] = np.full((3, 1, 1), 2)
    (tmp_path / "w.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "someone"}, protocol))
    with pytest.warns(UserWarning, match="disagrees with the config, which wins, on pixel_std$"):
        assert_as_recorded(detector_on_bytes(load_model(config_of(D2), tmp_path / "w.pkl")), D2)


@pytest.mark.parametrize(("name", "key"), [(MM, "cfg"), (MM2, "config")])
def test_the_config_and_the_names_inside_a_checkpoint(tmp_path, name, key):
    names = {"dataset_meta": {"classes": ("a", "b", "c")}} if name == MM else {"CLASSES": ["a", "b", "c"]}
    meta = {key: Config.fromfile(config_of(name)).pretty_text, **names}
    torch.save(
        {"meta": meta, "state_dict": {f"module.{k}": v for k, v in weights_of(name).items()}}, tmp_path / "w.pth"
    )
    model, class_names, _ = model_source(str(tmp_path / "w.pth")).build()
    assert class_names == ["a", "b", "c", "background"]
    assert_as_recorded(detector_on_bytes(model.eval()), name)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lost.yaml", "there is no file Base.yaml"),
        ("loop.yaml", "its own _BASE_"),
        ("tabs.yaml", "line 2"),
        ("code.yaml", "MODEL.META_ARCHITECTURE is '!!python/object/apply:os.mkdir'"),
        ("lazy.py", "cannot read lazy.py as a detectron2 config: FileNotFoundError"),
        ("lost.py", "give the checkpoint as MODEL"),
        ("code.pth", "more than data, so it is not run"),
        ("w.pth", "does not say which model they are for"),
        (f"{CONFIGS}/{D2}.yaml --weights code.pkl", "with no tensors"),
        (f"{CONFIGS}/{D2}.yaml --weights w.pth", "1 not in the model: sem_seg_head.bias [2]"),
        (f"{CONFIGS}/{D2}.yaml --weights w.pth", "1 missing: backbone.bottom_up.res3.0.shortcut.norm.bias [32]"),
    ],
)
def test_mistakes_are_explained_and_no_stored_code_runs(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "lost.yaml": "_BASE_: Base.yaml",
        "loop.yaml": "_BASE_: ./loop.yaml",
        "tabs.yaml": "MODEL:\n\tMASK_ON: True",
        "code.yaml": "MODEL:\n  META_ARCHITECTURE: !!python/object/apply:os.mkdir [sprung]",
        "lazy.py": "from ..common.models import model",
        "lost.py": "_base_ = 'base.py'",
    }.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "code.pkl").write_bytes(pickle.dumps({"model": Trap()}))
    state = weights_of(D2) | {"sem_seg_head.bias": torch.ones(2)}
    del state["backbone.bottom_up.res3.0.shortcut.norm.bias"]
    torch.save({"model": state}, "w.pth")
    torch.save({"state_dict": state, "meta": {"cfg": "model = __import__('os').mkdir('sprung')"}}, "code.pth")
    status, _, errors = run("export", *arguments.split(), "-o", "m.onnx")
    assert (status, (tmp_path / "sprung").exists()) == (1, False)
    assert message in errors


@pytest.mark.parametrize(
    ("preset", "level_of"),
    [
        (DETECTRON2, lambda side: torch.floor(4 + torch.log2(side / 224 + 1e-8))),
        (MMDETECTION, lambda side: torch.floor(torch.log2(side / 56 + 1e-6)) + 2),
    ],
)
def test_each_library_has_its_own_boundaries_between_levels(preset, level_of):
    for level in (3, 4, 5):
        area = torch.tensor(preset.level_area(level))
        assert level_of(torch.stack([area.nextafter(area * 0), area]).sqrt()).tolist() == [level - 1, level]
