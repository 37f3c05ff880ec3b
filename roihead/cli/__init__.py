"""The `roihead` command, and how it ends.

Each subcommand is a module with a `SUMMARY`, `add_flags` and `run`, which imports only what it needs and returns the
exit status.
"""

import argparse
import signal
import warnings
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from .._files import printable
from . import bench, bundle, detect, engine, eval, export, info, train, verify
from .output import note

# Of each module that we import, the package. Another missing module may be a typo, which pip must not be sent for.
_PACKAGES = {"PIL": "pillow", "google": "protobuf", "font_roboto": "font-roboto", "yaml": "pyyaml"}
_PACKAGES |= {
    name: name for name in ("contourpy", "imagecodecs", "matplotlib", "msgspec", "numpy", "onnx", "onnxscript")
}
_PACKAGES |= {
    name: name for name in ("pycocotools", "safetensors", "shapely", "tifffile", "torch", "torchvision", "tqdm")
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # it repeats stray arguments, which may be file names from a wildcard


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="roihead", description="Train R-CNNs, and deploy them to ONNX Runtime and TensorRT.")
    parser.add_argument("--version", action="version", version=f"roihead {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (train, eval, export, engine, verify, detect, bench, bundle, info):
        name = command.__name__.rpartition(".")[2]
        subparser = subparsers.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        subparser.set_defaults(run=command.run)
        command.add_flags(subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that drafts are removed then too
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(message)
            warnings.filterwarnings("ignore", "an array has 16 bits")  # which has been said of its file
            status: int = arguments.run(arguments)
        return status
    except ModuleNotFoundError as error:
        module = (error.name or "").split(".")[0]
        note(f"this needs {module}. Run pip install {_PACKAGES[module]}" if module in _PACKAGES else error)
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        note(error)
    except KeyboardInterrupt:
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
    return 1
