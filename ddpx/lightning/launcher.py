"""Start a Trainer's other ranks, and end them all if one fails."""

import atexit
import functools
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.strategies.launchers.subprocess_script import (
    _basic_subprocess_cmd,
    _hydra_subprocess_cmd,
)
from lightning.fabric.utilities import imports
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.strategies.launchers.launcher import _Launcher

from ddpx.collectives import job
from ddpx.errors import DDPXError
from ddpx.host import processes
from ddpx.host.spawn import spawn
from ddpx.lightning.ranks import Ranks
from ddpx.membership.identity import RankInfo


class Launcher(_Launcher):
    """In a script, this process is the host's first rank, and the others run the script again.

    A notebook cannot be run again, so there each call sends the Trainer to new processes.
    """

    def __init__(self, strategy: Ranks) -> None:
        self._strategy = strategy
        self._has_fitted = False

    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def kill(self, signum: Any) -> None:
        """Ranks agree among themselves on when to stop, so no signal is passed on."""

    def launch(
        self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer | None = None, **kwargs: Any
    ) -> Any:
        strategy, environment = self._strategy, self._strategy.cluster_environment
        assert environment is not None
        joined = job.current_or_none()
        if not strategy.has_joined:
            environment.validate_settings(num_devices=strategy.num_processes, num_nodes=strategy.num_nodes)
        ranks_exist = environment.creates_processes_externally or (
            joined is not None and joined.world.size > 1
        )
        if strategy.num_processes > 1 and not ranks_exist:
            first = strategy.rank_info()
            rank_infos = [
                replace(first, rank=first.rank + i, local_rank=i) for i in range(strategy.num_processes)
            ]
            environments = [
                rank_info.as_environment() | {"NODE_RANK": str(strategy.node_rank)}
                for rank_info in rank_infos
            ]
            if imports._IS_INTERACTIVE and trainer is None:  # Fabric's.
                return spawn(functools.partial(function, *args, **kwargs), environments)[0]
            if imports._IS_INTERACTIVE and trainer is not None:
                return self._run_in_workers(
                    functools.partial(function, *args, **kwargs), trainer, environments
                )
            _rerun_script(rank_infos[1:], environments[1:])
        return function(*args, **kwargs)

    def _run_in_workers(
        self, call: Callable[[], Any], trainer: pl.Trainer, environments: list[dict[str, str]]
    ) -> Any:
        if self._has_fitted and trainer.state.fn == "fit":
            raise DDPXError(
                "In a notebook, a Trainer with several replicas can fit once. "
                "Make a new Trainer, and pass ckpt_path= to go on from where this one stopped."
            )
        if trainer.state.fn == "predict":  # So that every prediction comes back, and in order.
            environments = [RankInfo().as_environment()]
        work = functools.partial(_work, call, trainer, torch.get_rng_state(), len(environments))
        (collected, report), *_ = spawn(work, environments)
        self._has_fitted |= trainer.state.fn == "fit"
        self._strategy.last_report = report
        _MultiProcessingLauncher(trainer.strategy)._recover_results_in_main_process(collected, trainer)  # type: ignore[arg-type]
        return collected.trainer_results


def _work(call: Callable[[], Any], trainer: pl.Trainer, random_state: torch.Tensor, replicas: int) -> Any:
    strategy: Any = trainer.strategy
    strategy.parallel_devices = strategy.parallel_devices[:replicas]
    torch.set_rng_state(random_state)
    return _MultiProcessingLauncher(strategy)._collect_rank_zero_results(trainer, call()), strategy.report()


def _rerun_script(rank_infos: list[RankInfo], environments: list[dict[str, str]]) -> None:
    from hydra.core.hydra_config import HydraConfig  # Slow to import, and one rank has no need of it.

    children = processes.Children()
    for rank_info, environment in zip(rank_infos, environments, strict=True):
        command, folder = _basic_subprocess_cmd(), None
        if HydraConfig.initialized():
            command, folder = _hydra_subprocess_cmd(rank_info.local_rank)
        children.start(rank_info.rank, command, environment, folder)
    is_exiting = threading.Event()

    def is_agreed_stop(code: int) -> bool:
        joined = job.current_or_none()
        return code == 128 + signal.SIGTERM and joined is not None and joined.stop.has_stopped

    def end_job(failed: dict[int, int]) -> None:
        children.stop(grace=0)
        processes.exit_now("; ".join(processes.describe_exit(*child) for child in failed.items()) + ".")

    def watch() -> None:
        # This rank normally raises by itself, at its next collective. It may be busy elsewhere, though.
        if (failed := children.wait(is_agreed_stop)) and not is_exiting.wait(processes.GRACE_SECONDS):
            end_job(failed)

    def at_exit() -> None:
        is_exiting.set()
        joined = job.current_or_none()
        if joined is None or joined.world.size == 1 or joined.monitor.first_failure() is not None:
            children.stop()
            if joined is None or joined.has_failed:
                return
        if failed := children.wait(is_agreed_stop):
            time.sleep(processes.GRACE_SECONDS / 3)
            end_job(failed)

    threading.Thread(target=watch, name="ddpx-children", daemon=True).start()
    atexit.register(at_exit)
