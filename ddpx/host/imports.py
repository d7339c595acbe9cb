"""Keep imports cheap: `import ddpx` does not import torch, and a new rank imports it as fast as it can."""

import contextlib
import gc
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ddpx.errors import DDPXError


def require(module: str, extra: str) -> Any:
    """Import a module that one of ddpx's extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise DDPXError(
            f"This needs {module}. In the ddpx checkout run `pip install '.[{extra}]'`."
        ) from error


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback = name, callback
        self._searching = False

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._callback()

        spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec


def when_imported(name: str, callback: Callable[[], None]) -> None:
    """Call `callback` once the module `name` has been imported, or now if it already is."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


def on_import(name: str, callback: Callable[[ModuleType], None]) -> contextlib.ExitStack:
    """As `when_imported`, but only until the block ends, and `callback` is given the module."""
    watcher = _Watcher(name, lambda: callback(sys.modules[name]))
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, watcher)

    def stop_watching() -> None:
        if watcher in sys.meta_path:
            sys.meta_path.remove(watcher)

    # Not a generator, whose end would run while the interpreter shuts down, if the block never ends.
    (block := contextlib.ExitStack()).callback(stop_watching)
    return block


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For the first imports of a process that ddpx started, whose objects all live as long as it does.

    The collector would walk them again and again, for a quarter of the time that Lightning takes to load.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
