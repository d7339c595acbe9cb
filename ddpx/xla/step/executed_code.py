"""Note which Python code a trace runs, and so which attributes and globals it can have read."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ddpx.host.frames import is_library


class ExecutedCode:
    def __init__(self, on_user_code: Callable[[types.CodeType, dict[str, Any]], None]) -> None:
        self._codes: dict[int, types.CodeType] = {}
        self._on_user_code = on_user_code

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        codes, debugger = self._codes, sys.gettrace()

        def on_call(frame: types.FrameType, event: Any, argument: Any) -> Any:
            code = frame.f_code
            if id(code) not in codes:
                codes[id(code)] = code
                if not is_library(code.co_filename):
                    self._on_user_code(code, frame.f_globals)
            return debugger(frame, event, argument) if debugger else None

        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(debugger)

    def names(self) -> set[str]:
        """Attribute names in that code, and strings, which `getattr` may take for names."""
        found: set[str] = set()
        for code in self._codes.values():
            found.update(code.co_names, (value for value in code.co_consts if isinstance(value, str)))
        return found

    def looked_at_hyperparameters(self) -> bool:
        """Whether the user's own code did, for instance to log the learning rate."""
        own = (code for code in self._codes.values() if not is_library(code.co_filename))
        return any({"param_groups", "get_last_lr"}.intersection(code.co_names) for code in own)

    def stepped_a_scheduler(self) -> bool:
        schedulers = torch.optim.lr_scheduler.__file__
        return any(code.co_name == "step" and code.co_filename == schedulers for code in self._codes.values())
