"""Replace the body of an optimizer class's `step`, and leave alone everything that surrounds it.

torch wraps that body in a function that runs the step hooks. Schedulers and users keep references to the
wrapper, so assigning another `step` would miss their calls. The body is therefore replaced inside it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from ddpx.patches import Changes, Span, patch

_WRAPPER_CODE = Optimizer.profile_hook_step(print).__code__
_overrides = Changes()


@patch(
    "The body of `step`, in a class of optimizer that ddpx updates by rule",
    Span.PROCESS,
    "Its optimizers can outlive a run. Other optimizers of that class still get torch's own update",
)
def overriding(changes: Changes) -> None:
    changes.enter_context(_overrides)


def override_step(optimizer_class: type[Optimizer], step: Callable[..., Any]) -> None:
    """Between its hooks, `optimizer.step(...)` now calls `step(torchs_step, optimizer, ...)`."""
    overriding.keep()
    wrapper = inspect.unwrap(optimizer_class.step, stop=lambda each: each.__code__ is _WRAPPER_CODE)
    (body,) = wrapper.__closure__
    if getattr(torchs_step := body.cell_contents, "func", None) is not step:
        body.cell_contents = functools.partial(step, torchs_step)
        _overrides.callback(setattr, body, "cell_contents", torchs_step)
