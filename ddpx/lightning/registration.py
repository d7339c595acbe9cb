"""Make `Trainer(strategy="ddpx")` work, without loading XLA for Trainers that do not ask for it."""

import importlib
from typing import Any

from lightning.pytorch.strategies import Strategy, StrategyRegistry

from ddpx.backends import registry
from ddpx.errors import DDPXError
from ddpx.lightning import connectors
from ddpx.lightning.accelerator import accelerator_for
from ddpx.lightning.precision import precision_for
from ddpx.patches import Changes, Span, patch

_NAMES: dict[str, dict[str, Any]] = {
    "ddpx": {},
    "ddpx_zero": {"zero": True},
    "ddpx_fsdp": {"fsdp": True},
    "ddpx_native": {"backend": "native"},
    "ddpx_eager": {"backend": "eager"},
}


def _backend_of(strategy: Any) -> str | None:
    """The strategy's back end, or None if it is not ddpx's."""
    if isinstance(strategy, str):
        return _NAMES[strategy.lower()].get("backend", "auto") if strategy.lower() in _NAMES else None
    return strategy.options.backend if getattr(strategy, "strategy_name", None) == "ddpx" else None


def _precision(requested: Any, accelerator: Any) -> Any:
    return precision_for(
        requested, accelerator.kind, registry.device_type(accelerator.backend, accelerator.kind)
    )


def _create(**options: Any) -> Any:
    return importlib.import_module("ddpx.lightning.strategy").DDPXStrategy(**options)


def _for_this_package(strategy: Any) -> None:
    """Convert, in place, a strategy that was built on the other of Lightning's two packages."""
    if not isinstance(strategy, Strategy):
        if type(strategy).__name__ != "DDPXStrategy" or not type(strategy).__module__.startswith("ddpx."):
            raise DDPXError(f"{type(strategy).__name__} needs a Trainer that is imported from `lightning`.")
        made = _create(**vars(strategy.options))
        strategy.__class__, strategy.__dict__ = type(made), vars(made)


def _for_fabric(strategy: Any) -> Any:
    module = importlib.import_module("ddpx.lightning.fabric_strategy")
    if isinstance(strategy, module.FabricStrategy):
        return strategy
    given = _create(**_NAMES[strategy.lower()]) if isinstance(strategy, str) else strategy
    return module.FabricStrategy(given.options)


@patch(
    "ddpx's names in Lightning, and its choice of plugins for them",
    Span.PROCESS,
    "A Trainer picks both before any strategy runs, and reserves TPUs for its own strategy",
)
def strategies(changes: Changes) -> None:
    for name, options in _NAMES.items():
        StrategyRegistry.register(name, _create, "Data parallelism by ddpx", override=True, **options)
        changes.callback(StrategyRegistry.remove, name)
    connectors.choose_for_trainer(changes, _backend_of, _for_this_package, accelerator_for, _precision)
    connectors.choose_for_fabric(changes, _backend_of, _for_fabric, accelerator_for)
