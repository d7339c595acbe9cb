"""Add to a module's own hooks, where a callback's would come at the wrong time or not at all."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from lightning import LightningModule

from ddpx.patches import Changes


def _call_each(functions: Sequence[Callable[..., object]], *args: Any) -> None:
    for function in functions:
        function(*args)


def add_to_hook(
    module: LightningModule, name: str, action: Callable[..., object], first: bool = False
) -> Changes:
    """Call `action` with the hook's arguments, last or `first`, until the result is closed."""
    own = getattr(module, name)
    # No closure, so that the module can still be pickled.
    hook = functools.partial(_call_each, (action, own) if first else (own, action))
    (changes := Changes()).set(module, name, hook)
    return changes
