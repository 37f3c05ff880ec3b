"""Other versions of the packages that roihead declares, each set in a folder to put in front of the environment's."""

import hashlib
import importlib.metadata
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement


def declared(extra=""):
    """Returns the requirements of a plain install with that extra, by name."""
    requirements = map(Requirement, importlib.metadata.requires("roihead"))
    return {item.name: item for item in requirements if not item.marker or item.marker.evaluate({"extra": extra})}


def oldest(extra=""):
    """Returns each lower bound as a pin, by name."""
    pins = {}
    for name, requirement in declared(extra).items():
        for bound in requirement.specifier:
            if bound.operator == ">=":
                pins[name] = f"{name}=={bound.version}"
    return pins


def folder_with(*requirements):
    """Returns a folder with these packages, which it installs on the first call. pip's flags may come among them."""
    key = hashlib.sha256(repr((sys.version, requirements)).encode()).hexdigest()[:12]
    folder = Path(__file__).parents[2] / "build/versions" / key
    if not folder.exists():
        command = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-compile",
            "--no-warn-conflicts",
            "--upgrade",
        ]
        subprocess.run([*command, "--target", folder.with_suffix(".draft"), *requirements], check=True)
        folder.with_suffix(".draft").rename(folder)
    return folder


def versions_in(folder):
    return {package.name.lower(): package.version for package in importlib.metadata.distributions(path=[str(folder)])}
