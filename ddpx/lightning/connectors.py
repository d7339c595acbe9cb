"""Step into the private code in which a Trainer, or Fabric, turns its arguments into plugins."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.connector import _Connector
from lightning.pytorch.trainer import setup
from lightning.pytorch.trainer import trainer as trainer_module
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

from ddpx.lightning.requeue import CheckpointConnector
from ddpx.patches import Changes


def choose_for_trainer(
    changes: Changes,
    backend_of: Callable[[Any], str | None],
    adopt: Callable[[Any], None],
    accelerator_for: Callable[[Any, str], Any],
    precision_for: Callable[[Any, Any], Any],
) -> None:
    """Let a strategy pick its accelerator and precision plugin from the Trainer's flags.

    Lightning would refuse a TPU, need CUDA for a GPU, and turn 16-mixed into bf16-mixed on a CPU.
    """
    connector: Any = _AcceleratorConnector
    initialize, init_precision = connector.__init__, connector._check_and_init_precision
    log_device_info = setup._log_device_info

    @functools.wraps(initialize)
    def with_accelerator(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(initialize).bind(*args, **kwargs)
        call.apply_defaults()
        if backend := backend_of(strategy := call.arguments["strategy"]):
            call.arguments["accelerator"] = accelerator_for(call.arguments["accelerator"], backend)
            if not isinstance(strategy, str):
                adopt(strategy)
                # Left by an earlier Trainer.
                strategy._accelerator = strategy._precision_plugin = strategy.parallel_devices = None
                strategy.cluster_environment = None
        initialize(*call.args, **call.kwargs)

    def with_precision(self: Any) -> Any:
        if backend_of(self.strategy):
            return precision_for(self._precision_plugin_flag or self._precision_flag, self.accelerator)
        return init_precision(self)

    def with_device_info(trainer: pl.Trainer) -> None:
        if backend_of(trainer.strategy):  # This is the first call that has both the Trainer and its strategy.
            trainer._checkpoint_connector = CheckpointConnector(trainer)
        with warnings.catch_warnings():
            if backend_of(trainer.strategy):  # Lightning knows only its own accelerators.
                warnings.filterwarnings("ignore", f"{trainer.accelerator.name().upper()} available but not")
            log_device_info(trainer)

    def unless_ours(verify: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        return lambda model, strategy: None if backend_of(strategy) else verify(model, strategy)

    changes.wrap(trainer_module, "_verify_strategy_supports_compile", unless_ours)
    changes.set(connector, "__init__", with_accelerator)
    changes.set(connector, "_check_and_init_precision", with_precision)
    changes.set(setup, "_log_device_info", with_device_info)


def choose_for_fabric(
    changes: Changes,
    backend_of: Callable[[Any], str | None],
    strategy_for: Callable[[Any], Any],
    accelerator_for: Callable[[Any, str], Any],
) -> None:
    connector: Any = _Connector
    initialize, init_precision = connector.__init__, connector._check_and_init_precision

    @functools.wraps(initialize)
    def with_strategy(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(initialize).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        if backend := backend_of(given["strategy"]):
            accelerator = connector._argument_from_env("accelerator", given["accelerator"], default="auto")
            given.update(
                strategy=strategy_for(given["strategy"]), accelerator=accelerator_for(accelerator, backend)
            )
        initialize(*call.args, **call.kwargs)

    def from_environment(stock: Callable[..., Any]) -> Any:
        """`fabric run` names the accelerator in a variable, which has been heeded by now."""
        return staticmethod(
            lambda name, current, default: (
                current
                if hasattr(current, "backend") and name == "accelerator"
                else stock(name, current, default)
            )
        )

    def with_precision(self: Any) -> Any:
        if backend_of(self.strategy):
            return self.strategy.precision_for(
                self._precision_instance or self._precision_input, self.accelerator
            )
        return init_precision(self)

    changes.set(connector, "__init__", with_strategy)
    changes.wrap(connector, "_argument_from_env", from_environment)
    changes.set(connector, "_check_and_init_precision", with_precision)
