"""Make `Trainer(strategy="ddpx")` work, without loading XLA for Trainers that do not ask for it."""

import importlib
from typing import Any

from lightning.pytorch.strategies import StrategyRegistry

from ddpx import backends
from ddpx.lightning import internals
from ddpx.lightning.accelerator import accelerator_for
from ddpx.lightning.precision import precision_for
from ddpx.patches import Changes, Span, patch

_NAMES: dict[str, dict[str, Any]] = {
    "ddpx": {},
    "ddpx_zero": {"zero": True},
    "ddpx_eager": {"backend": "eager"},
}


def _backend_of(strategy: Any) -> str | None:
    """None for a strategy that is not ours."""
    if isinstance(strategy, str):
        return _NAMES[strategy.lower()].get("backend", "xla") if strategy.lower() in _NAMES else None
    return strategy.options.backend if getattr(strategy, "strategy_name", None) == "ddpx" else None


def _precision(requested: Any, accelerator: Any) -> Any:
    return precision_for(requested, backends.device_type(accelerator.backend, accelerator.kind))


def _create(**options: Any) -> Any:
    return importlib.import_module("ddpx.lightning.strategy").DDPXStrategy(**options)


@patch(
    "ddpx's names in Lightning, and its choice of plugins for them",
    Span.PROCESS,
    "A Trainer picks both before any strategy runs, and reserves TPUs for its own strategy",
)
def strategies(changes: Changes) -> None:
    for name, options in _NAMES.items():
        StrategyRegistry.register(name, _create, "Data parallelism by ddpx", override=True, **options)
        changes.callback(StrategyRegistry.remove, name)
    internals.choose_plugins(changes, _backend_of, accelerator_for, _precision)
