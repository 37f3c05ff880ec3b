"""The refusal of a stored format that this release does not know."""

import pytest

from roihead.upgrades import FORMAT_VERSION, check_format


@pytest.mark.parametrize("version", [0, -1, None, "2", 2.5, [1]])
def test_a_format_that_no_release_writes_is_called_damaged(version):
    with pytest.raises(ValueError, match=r"m\.pth is damaged") as refusal:
        check_format("m.pth", version)
    assert "Upgrade" not in str(refusal.value)


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(ValueError, match="Upgrade roihead"):
        check_format("m.pth", FORMAT_VERSION + 1)
