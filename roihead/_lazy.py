"""Imports that wait until they are needed: deployment needs no torch, and training no ONNX."""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def lazy_names(package: str, modules: Mapping[str, str], submodules: Sequence[str] = ()) -> Callable[[str], object]:
    """Returns a module-level `__getattr__` that imports a name on first use.

    Args:
        package: the `__name__` of the package that offers the names.
        modules: maps each name to the module that defines it. The module's name may be relative to `package`.
        submodules: the submodules of `package` that are also imported on first use.
    """

    def resolve(name: str) -> object:
        if name in submodules:
            return importlib.import_module(f".{name}", package)
        if name in modules:
            return getattr(importlib.import_module(modules[name], package), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return resolve


def when_imported(name: str, callback: Callable[[], None]) -> None:
    """Calls `callback` after any code imports the module `name`, or at once if the module is already imported."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, callback))


class _ImportWatcher(importlib.abc.MetaPathFinder):
    """Lets the other finders find one module, and wraps its loader so that the callback follows the import."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self.name = name
        self.callback = callback
        self.searching = False

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname != self.name or self.searching:
            return None
        self.searching = True  # the search below asks this finder again
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self.name:  # a loader may serve other modules too
                self.callback()

        spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec
