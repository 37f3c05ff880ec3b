import re
from pathlib import Path

import pytest
from support.commands import assert_succeeded, python

EXAMPLE = Path(__file__).parents[2] / "examples" / "register.py"


@pytest.mark.full_size
def test_recovers_the_angle_scale_and_shift(tmp_path):
    result = python(f"import runpy; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')", tmp_path / "out.png")
    assert_succeeded(result)
    assert list(map(float, re.findall(r"found (\S+),", result.stdout))) == pytest.approx(
        [0.5, 0.8, 0.15, -0.1], abs=1e-3
    )
    assert (tmp_path / "out.png").is_file()
