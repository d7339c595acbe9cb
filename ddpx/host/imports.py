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

from ddpx.errors import DDPXError, install_hint


def check_installed(module: str, extra: str, needed_by: str = "This") -> None:
    """Refuse to go on without a module that one of ddpx's extras installs. It is not imported."""
    package = module.partition(".")[0]
    if not sys.modules.get(package) and importlib.util.find_spec(package) is None:
        raise DDPXError(f"{needed_by} needs {module}. {install_hint(extra)}")


def require(module: str, extra: str) -> Any:
    """Import a module that one of ddpx's extras installs."""
    check_installed(module, extra)
    return importlib.import_module(module)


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
    """As `on_import`, for the rest of the process."""
    on_import(name, lambda module: callback())


def on_import(name: str, callback: Callable[[ModuleType], None]) -> contextlib.ExitStack:
    """Give `callback` the module `name` now if it is imported, or else once it is, until the block ends."""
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
