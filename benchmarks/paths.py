"""Where the benchmarks find their inputs."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[1]
SUPPORT = ROOT / "tests" / "support"


def shared_folder() -> Path:
    """Returns the folder of real images and trained detectors, which may be absent."""
    return Path(os.environ.get("ROIHEAD_SHARED", ROOT.parent / "shared"))


def accuracy_folder() -> Path:
    """Returns the folder in which to look for the runs of `make bench-accuracy`, which may be absent."""
    return Path(os.environ.get("ROIHEAD_ACCURACY", ROOT / "build" / "accuracy"))
