"""The files that result writers write."""

import numpy as np
import pytest
import tifffile

from roihead.data.images import ArrayImage
from roihead.data.writers import WRITERS, WriterSettings
from roihead.structures import Detections


@pytest.mark.parametrize(("height", "is_bigtiff"), [(512, False), (513, True)])
def test_a_label_image_is_a_bigtiff_if_its_bytes_could_pass_the_limit(height, is_bigtiff, tmp_path, monkeypatch):
    one_tile_of_uint16 = 512 * 512 * 2
    monkeypatch.setattr("roihead.data.writers.label_image._MAX_CLASSIC_TIFF_BYTES", one_tile_of_uint16)
    image = ArrayImage(np.zeros((height, 20, 3), np.uint8))
    detections = Detections({"boxes": np.array([[2.0, 3, 10, 8]]), "labels": np.array([1])})
    WRITERS["labels"](WriterSettings(categories={})).write(tmp_path / "labels.tif", image, detections)

    expected = np.zeros((height, 20), np.uint16)
    expected[3:8, 2:10] = 1
    with tifffile.TiffFile(tmp_path / "labels.tif") as file:
        assert file.is_bigtiff == is_bigtiff
        np.testing.assert_array_equal(file.asarray(), expected)
