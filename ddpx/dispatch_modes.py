"""Running an operator from inside a dispatch mode."""

from typing import Any

import torch
from torch._C import DispatchKey

__replay_scope__ = "trusted"


def run_operator(operator: Any, args: Any, kwargs: dict[str, Any] | None) -> Any:
    """torch turns lazy conjugation off there, so a kernel that conjugates, like `pinv`'s, would be wrong."""
    allowing: Any = torch._C._SetExcludeDispatchKeyGuard
    with allowing(DispatchKey.Conjugate, False), allowing(DispatchKey.Negative, False):
        return operator(*args, **kwargs or {})
