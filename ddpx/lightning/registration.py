"""Make `Trainer(strategy="ddpx")` work, without loading XLA for Trainers that do not ask for it."""

from typing import Any

from lightning.pytorch.strategies import StrategyRegistry

import ddpx
from ddpx.lightning import internals
from ddpx.lightning.accelerator import accelerator_for
from ddpx.lightning.precision import precision_for

NAMES = {"ddpx": {}, "ddpx_zero": {"zero": True}}


def _is_ddpx(strategy: Any) -> bool:
    return str(getattr(strategy, "strategy_name", strategy)).lower() in NAMES


def _create(**options: Any) -> Any:
    return ddpx.DDPXStrategy(**options)


def register() -> None:
    for name, options in NAMES.items():
        StrategyRegistry.register(
            name, _create, "One compiled XLA step on each replica", override=True, **options
        )
    internals.choose_plugins_for(_is_ddpx, accelerator_for, precision_for)
