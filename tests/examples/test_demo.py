import re
from pathlib import Path

from support.commands import assert_succeeded, python

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def test_a_short_run_already_finds_most_shapes(tmp_path):
    result = python(f"import runpy; runpy.run_path({str(DEMO)!r}, run_name='__main__')", tmp_path, "--steps", 200)
    assert_succeeded(result)
    found, total = map(int, re.search(r"found (\d+) of (\d+)", result.stdout).groups())
    assert found > total / 2
    assert (tmp_path / "detections.png").is_file()
