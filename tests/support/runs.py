"""Factories for `roihead train`."""

import itertools

import torch
from torch import nn

import roihead
from roihead.head import BoxLayers, MaskLayers, MaskPredictor, Sampler


def small_detector():
    body = nn.Sequential(*(x for width in (3, 16, 16) for x in (nn.Conv2d(width, 16, 3, 2, 1), nn.ReLU())))
    layers = {"box_head": BoxLayers(16 * 49, 64), "mask_head": MaskLayers(16, 8, 1)}
    layers |= {"mask_predictor": MaskPredictor(8, 5, 8), "sampler": Sampler(32)}
    return roihead.build_detector(body, 5, width=16, min_size=64, max_size=160, anchor_sizes=[28, 40], **layers)


def failing():
    """It does not script, and its fifth loss is NaN."""
    model, calls = small_detector(), itertools.count(1)
    del model.roi_heads.mask_loss
    model.roi_heads.mask_loss = lambda logits, *_: logits.mean() * (torch.nan if next(calls) == 5 else 0)
    return model


def upright_detector():
    body = nn.Sequential(*(x for width in (3, 16) for x in (nn.Conv2d(width, 16, 3, 2, 1), nn.ReLU())))
    layers = {"box_head": BoxLayers(16 * 49, 64), "sampler": Sampler(32), "proposals": (100, 100)}
    return roihead.build_detector(body, 5, width=16, min_size=64, max_size=160, anchor_sizes=[20, 32], **layers)
