"""The `roihead` command.

Each subcommand is a module with a `SUMMARY`, `add_flags` and `run`. `run` returns the exit status. It imports what
it needs when it is called, so that `--help` is quick and a command works without the other commands' dependencies.
"""

import argparse
import signal
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__
from .._addresses import hide_secrets
from .._files import printable
from . import bench, bundle, detect, engine, eval, export, info, inspect, train, verify
from .output import note

_COMMANDS = {
    "inspect": inspect,
    "train": train,
    "eval": eval,
    "export": export,
    "engine": engine,
    "verify": verify,
    "detect": detect,
    "bench": bench,
    "bundle": bundle,
    "info": info,
}
# The pip package of each module that roihead imports. Only these get the advice to run pip: any other missing module
# may be a typo in the user's factory, and a package of that name could be anybody's.
_PACKAGES = {
    "PIL": "pillow",
    "contourpy": "contourpy",
    "dask": "distributed",
    "distributed": "distributed",
    "google": "protobuf",
    "imagecodecs": "imagecodecs",
    "lxml": "lxml",
    "matplotlib": "matplotlib",
    "msgspec": "msgspec",
    "numpy": "numpy",
    "omegaconf": "omegaconf",
    "onnx": "onnx",
    "onnxscript": "onnxscript",
    "pandas": "pandas",
    "pyarrow": "pyarrow",
    "pycocotools": "pycocotools",
    "rasterio": "rasterio",
    "safetensors": "safetensors",
    "shapely": "shapely",
    "supervision": "supervision",
    "tifffile": "tifffile",
    "torch": "torch",
    "torchvision": "torchvision",
    "tqdm": "tqdm",
    "yaml": "pyyaml",
}
_INTERRUPTED = 128 + signal.SIGINT  # the exit status, as in a shell


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # The message repeats stray arguments. Those may be file names from a wildcard, so they are escaped, or
        # addresses with a password.
        super().error(printable(hide_secrets(message)))


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="roihead", description="Train R-CNNs, and deploy them to ONNX Runtime and TensorRT.")
    parser.add_argument("--version", action="version", version=f"roihead {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        subparser.set_defaults(run=command.run)
        command.add_flags(subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status. An expected error is printed without a traceback."""
    # Treat SIGTERM as Ctrl-C, so that half-written temporary files are removed in both cases.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments = make_parser().parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = arguments.run(arguments)
        return status
    except ModuleNotFoundError as error:
        module = (error.name or "").split(".")[0]
        note(f"this needs {module}. Run pip install {_PACKAGES[module]}" if module in _PACKAGES else error)
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        note(error)
    except KeyboardInterrupt:
        return _INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 1


def _show_warning(message: Warning | str, *details: Any, **more_details: Any) -> None:
    """Prints a warning without the file and the line that it came from."""
    note(message)
