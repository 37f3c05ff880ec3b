import pytest
from support.libraries import ENTRY_POINTS, assert_self_contained

from roihead._native import find_library


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_a_library_exports_its_entry_points_alone_and_links_to_no_other_host(name):
    if not (path := find_library(name)):
        pytest.skip(f"lib{name}.so was not built: `roihead info` says why")
    assert_self_contained(path)
