"""What the first release's `roihead` script and training example import from inside roihead.export."""

import importlib

import pytest

IMPORTED = {
    "cli": ["main"],
    "coco": ["CocoFile", "result_rows"],
    "files": ["printable", "replacing"],
    "image_files": ["read_image"],
    "masks": ["run_lengths"],
    "metadata": ["FORMAT_VERSION", "OtherFormat"],
    "sources": ["read_source"],
}


@pytest.mark.parametrize("module", IMPORTED)
def test_it_is_still_there(module):
    assert set(IMPORTED[module]) <= vars(importlib.import_module(f"roihead.export.{module}")).keys()
