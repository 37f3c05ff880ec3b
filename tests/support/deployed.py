"""Compares a deployed detector with what torch found, as `roihead verify` does on a GPU. It needs no torch."""

import pickle
from pathlib import Path

import numpy as np

from roihead.evaluation.comparison import TOLERANCES, pair_up
from roihead.export import Predictor, load_tensorrt
from roihead.structures.detections import Detections
from roihead.structures.mask_forms import run_lengths


def assert_finds_what_was_recorded(detect, recorded):
    """`recorded` is a pickle of batches of images, each with its detections."""

    def with_rle_masks(columns):
        masks = [run_lengths(mask[0] >= 0.5) for mask in columns["masks"]]
        return Detections({**columns, "masks": masks}, mask_form="rle")

    tolerances = TOLERANCES["reduced"]
    for images, expected in pickle.loads(Path(recorded).read_bytes()):
        pairs = []
        for source, export in zip(expected, detect(images), strict=True):
            pairs += pair_up(with_rle_masks(source), with_rle_masks(export))
        assert {kind for pair in pairs for kind in pair.differences} == {"box", "score", "mask"}
        assert np.mean([pair.agrees(tolerances) for pair in pairs]) >= tolerances["share"], pairs


def check_engine(engine, recorded, runtime, plugins):
    load_tensorrt(runtime, plugins)
    predictor = Predictor(engine)
    assert_finds_what_was_recorded(predictor, recorded)
    assert len(predictor([np.zeros((50, 50, 3), np.uint8)] * 9)) == 9  # more than the profile's batch


def rehearse_engine(onnx_path, folder, recorded, runtime, plugins):
    from support.stand_in_engine import stand_in_engine

    with stand_in_engine(onnx_path, folder, runtime) as engine:
        check_engine(engine, recorded, runtime, plugins)
