"""detectron2's and MMDetection's ways to resize, in the model and in Predictor."""

import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from roihead.export.runtime import images

from roihead._resize import resized_size
from roihead.detector.filters import resize_bytes

SIZES = [((97, 61), (40, 25)), ((30, 47), (100, 157)), ((64, 80), (32, 40)), ((50, 9), (7, 31)), ((1, 5), (3, 5))]
# The CRC-32 of what cv2.resize of OpenCV 4.10 gives for each.
OPENCV = [2593152561, 2552805080, 4007789650, 1988000915, 3092678490]


def both_ways(source, size, filter):
    pixels = np.random.RandomState(0).randint(0, 256, (*source, 3), np.uint8)
    planes = pixels.transpose(2, 0, 1)
    ours = resize_bytes(torch.tensor(planes) / 255, size, filter).numpy()
    for given in (planes, planes / 255):
        np.testing.assert_array_equal(images.resize_bytes(given, size, filter), ours)
    return pixels, np.rint(ours * 255).astype(np.uint8).transpose(1, 2, 0)


@pytest.mark.parametrize(("source", "size"), SIZES)
def test_the_bytes_of_pillow(source, size):
    pixels, resized = both_ways(source, size, "pillow")
    wide = Image.fromarray(pixels).resize((size[1], source[0]), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(resized, wide.resize(size[::-1], Image.Resampling.BILINEAR))


@pytest.mark.parametrize(("sizes", "checksum"), list(zip(SIZES, OPENCV, strict=True)))
def test_the_bytes_of_opencv(sizes, checksum):
    assert zlib.crc32(both_ways(*sizes, "opencv")[1].tobytes()) == checksum


@pytest.mark.parametrize(
    ("size", "detectron2", "mmdetection"),
    [
        ((480, 640), (800, 1067), (800, 1067)),
        ((640, 427), (1199, 800), (1199, 800)),
        ((470, 860), (728, 1333), (729, 1333)),
        ((496, 88), (1333, 236), (1333, 237)),
    ],
)
def test_sizes_that_the_libraries_gave(size, detectron2, mmdetection):
    assert resized_size(*size, 800, 1333, None, "detectron2") == detectron2
    assert resized_size(*size, 800, 1333, None, "nearest") == mmdetection
