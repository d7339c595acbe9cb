"""`torch.compile`, inside a step that ddpx captures whole."""

from collections.abc import Callable
from typing import Any

from ddpx.host.imports import on_import
from ddpx.patches import Changes, Span, patch

__replay_scope__ = "trusted"

# One for each run that has not ended, of which the last decides.
_deciders: list[Callable[[], bool]] = []


@patch(
    "`torch.compile` may run the original", Span.RUN, "ddpx compiles the whole step, and must see all of it"
)
def _asking(changes: Changes) -> None:
    def around(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda callback: None if callback and _deciders[-1]() else stock(callback)

    def adapt(eval_frame: Any) -> None:
        changes.wrap(eval_frame, "_callback_from_stance", around)

    changes.enter_context(on_import("torch._dynamo.eval_frame", adapt))


def run_as_written(run: Changes, should: Callable[[], bool]) -> None:
    """Until `run` is closed, each call of a compiled function asks `should` whether to run the original."""
    _deciders.append(should)
    run.callback(_deciders.remove, should)
    run.enter_context(_asking.applied())
