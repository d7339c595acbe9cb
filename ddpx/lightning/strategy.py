"""The Lightning strategy: the order in which a Trainer's run is set up, stepped, saved and taken down."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Concatenate, ParamSpec

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ddpx import api, compile_stats
from ddpx.checkpoint import folder_writing, scatter
from ddpx.checkpoint.reading import KEY, is_folder, read, require_state_dict
from ddpx.checkpoint.writing import snapshot
from ddpx.collectives import job
from ddpx.errors import DDPXError
from ddpx.lightning import checkpoints, internals, report, requeue
from ddpx.lightning.launcher import Launcher
from ddpx.lightning.options import StrategyOptions
from ddpx.lightning.ranks import Ranks
from ddpx.lightning.session import Session
from ddpx.optim.updates import parameters_of
from ddpx.parallel import batch_norm
from ddpx.patches import Changes
from ddpx.weights import adapter_state

__replay_scope__ = "observed"

P = ParamSpec("P")


def _takes_arguments_of(options: Callable[P, Any]) -> Callable[[Any], Callable[Concatenate[Any, P], None]]:
    """Give a constructor the signature of a dataclass, for `inspect` and type checkers alike."""

    def decorate(constructor: Any) -> Any:
        constructor.__signature__ = inspect.signature(vars(options)["__init__"])
        return constructor

    return decorate


class DDPXStrategy(Ranks, ParallelStrategy):  # type: ignore[misc]
    """Data-parallel training, one process a replica.

    Args:
        bucket_cap_mb: The most gradient data in one collective.
        find_unused_parameters: Allow steps that leave some parameters without a gradient.
        zero: Shard the optimizer's state and its update across ranks.
        replay: Run a step's graph again without tracing its Python, where that gives the same result.
        strict: Raise on an unexpected compile, a graph break or a fallback to the CPU.
        timeout: The longest wait for another rank, not counting its compiles.
        zero_group_size: Shard within groups of this many neighbouring ranks. The default is all ranks.
        skip_nonfinite: Skip, and count, the updates whose gradients are not finite.
        cpu_kernels: On a CPU, use ATen's kernels where they beat XLA's.
        async_save: Write checkpoints in the background.
        hlo_dir: Write each step graph's HLO here.
        profile_dir: Write a profile of five training batches here.
        cache_dir: The folder or URL that keeps XLA's compiled graphs for later runs, or "none".
        backend: "xla" compiles each step as one graph. "native" records a real step and replays it, on stock
            PyTorch. "eager" only runs it. "auto" is "xla" where that can drive the device, and else "native".
        compile: On the native back end, send each replayed graph through inductor. XLA always compiles.
        pad_to_buckets: Pad batches of tokens to 128, 256, 512 and so on, or to the next of these lengths.
        fsdp: Shard parameters, gradients and optimizer state across ranks.
        fsdp_group_size: Shard within groups of this many neighbouring ranks. The default is all ranks.
        fsdp_blocks: The classes, or their names, of the layers to gather whole. The default finds them.
        activation_checkpointing: Recompute blocks in the backward pass: True, or their classes or names.
        single_file: Under `fsdp`, write each checkpoint as one ordinary file.
    """

    strategy_name = "ddpx"

    @_takes_arguments_of(StrategyOptions)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.options = StrategyOptions(*args, **kwargs)
        self.last_report = {}
        self._own_io = checkpoints.AtomicCheckpointIO(self.options.async_save)
        self._session: Session | None = None
        self._syncs_gradients = False
        self._loaded_path: Any = None
        self._last_resume_state: dict[str, Any] = {}

    def report(self) -> dict[str, Any]:
        """The graphs, buckets, speed and times of the latest `fit`, and of the evaluations since."""
        if (session := self._session) is None:
            return self.last_report
        if session.is_fitting:
            return session.report()
        return report.followed_by(self.last_report, session.report())

    # Setting up

    def _configure_launcher(self) -> None:
        self.prepare_to_launch()
        if self.options.async_save and self._checkpoint_io is not None:
            raise DDPXError("async_save is set, but a CheckpointIO plugin does the saving.")
        if self._writes_folders and self._checkpoint_io is not None:
            raise DDPXError("A CheckpointIO plugin cannot write sharded checkpoints. Set single_file=True.")
        self._launcher = Launcher(self)

    def setup_environment(self) -> None:
        assert self.lightning_module is not None
        (rank_info, backend), was_joined = self.prepare_to_join(), job.current_or_none()
        with contextlib.ExitStack() as unless_started:
            run = unless_started.enter_context(Changes())
            joined = api.start(run, backend, rank_info, **vars(self.options))
            is_alone_in_larger_job = rank_info.world_size == 1 and was_joined is joined
            self._group = joined.group([joined.rank_info.rank]) if is_alone_in_larger_job else joined.world
            self.check_group_sizes()
            self._session = Session(self.lightning_module.trainer, joined, self._group, self.options, run)
            unless_started.pop_all()
        rank_zero_only.rank = joined.rank_info.rank  # type: ignore[attr-defined]
        self._syncs_gradients = True
        self._own_io.start()

    def setup(self, trainer: pl.Trainer) -> None:
        session, module = self._running, trainer.lightning_module
        self.precision_plugin.convert_module(module)
        session.model.distribute()
        self.model_to_device()
        session.prepare_model()
        if session.is_fitting:
            kind = torch.nn.Module if self._layer_sync else torch.nn.SyncBatchNorm
            batch_norm.synchronize(module, session.group, kind)
            self.setup_optimizers(trainer)
            session.prepare_to_train()
        self.setup_precision_plugin()

    def model_to_device(self) -> None:
        assert self.lightning_module is not None
        self.lightning_module.to(self.root_device)

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Layers are made on the CPU, where they draw the same weights as under DDP and compile nothing."""
        with super().tensor_init_context(empty_init), torch.device("cpu"):
            yield

    @contextlib.contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        with self._running.building():
            yield

    @property
    def _running(self) -> Session:
        assert self._session is not None
        return self._session

    # Stepping

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if self._session is not None and self._session.trainer.state.stage is not None:
            batch = self._session.steps.prepare_batch(batch)
            if (prefetch := self._session.backend.prefetch) and self._session.loops.moves_batches_itself:
                batch = internals.map_movable_tensors(batch, prefetch)
        return super().batch_to_device(batch, device, dataloader_idx)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._own_io.raise_if_failed()
        trainer = self._running.trainer
        most = trainer.max_steps if trainer.max_steps > 0 else float("inf")
        self._running.clock.start_batch(min(most, trainer.num_training_batches))

    def backward(self, closure_loss: torch.Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        reducer = self._session.reducer if self._session else None
        if reducer is None or not self._syncs_gradients:
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        # At the end of the backward pass itself, so that every hook sees averaged gradients.
        reducer.expect_backward([closure_loss], must_reduce=True, is_certain=True)
        try:
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        finally:
            reducer.expect_nothing()

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        before, self._syncs_gradients = self._syncs_gradients, False
        try:
            yield
        finally:
            self._syncs_gradients = before

    def on_validation_start(self) -> None:
        self._running.evaluation.start()

    on_test_start = on_predict_start = on_validation_start

    def validation_step(self, *args: Any) -> Any:  # type: ignore[override]
        return self._running.steps.evaluate("validation step", super().validation_step, *args)

    def test_step(self, *args: Any) -> Any:  # type: ignore[override]
        return self._running.steps.evaluate("test step", super().test_step, *args)

    def predict_step(self, *args: Any) -> Any:  # type: ignore[override]
        return self._running.steps.evaluate("predict step", super().predict_step, *args)

    # Checkpoints

    @property
    def checkpoint_io(self) -> CheckpointIO:
        return self._own_io if self._checkpoint_io is None else super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self.lightning_module is not None:
            adapter_state.on_save(self.lightning_module, checkpoint := dict(checkpoint))
        own: dict[str, Any] = {"world_size": self.world_size}
        session = self._session
        if session is not None:
            session.preemption.note_saved(filepath)
        if "optimizer_states" in checkpoint:
            state = session.resume_state() if session and session.is_fitting else self._last_resume_state
            checkpoint = checkpoint | {KEY: checkpoint.get(KEY, {}) | state}
        else:
            self.barrier("saving a checkpoint")  # A rank that met a bad value raises here.
        if self._writes_folders:
            target = self._own_io.locate(filepath, storage_options)
            self._own_io.save_parts(
                lambda: folder_writing.begin(checkpoint, own, self._optimized_names(), target, self._group)
            )
        else:
            checkpoint = scatter.whole_on_first_rank(checkpoint, self.is_global_zero)
            if self.is_global_zero:
                on_host = snapshot(checkpoint, own, self._group.backend.read if self._group else list)
                self.checkpoint_io.save_checkpoint(on_host, filepath, storage_options)
        compile_stats.checkpoints.note(filepath)  # So that a failed check of replay can name a good one.

    def remove_checkpoint(self, filepath: Any) -> None:
        compile_stats.checkpoints.forget(filepath)
        super().remove_checkpoint(filepath)

    @property
    def _writes_folders(self) -> bool:
        return self.options.fsdp and not self.options.single_file

    def _optimized_names(self) -> list[list[str]]:
        assert self.lightning_module is not None
        names = {parameter: name for name, parameter in self.lightning_module.named_parameters()}
        return [[names[parameter] for parameter in parameters_of(each)] for each in self.optimizers]

    def _read_whole(self, path: Any, weights_only: bool | None) -> dict[str, Any] | DDPXError:
        try:
            if self.checkpoint_io is not self._own_io or is_folder(located := self._own_io.locate(path)):
                loaded = super().load_checkpoint(path, weights_only)
            else:
                require_state_dict(located)
                loaded = read(located, weights_only is not False, may_map=self.options.fsdp)
            if "state_dict" not in loaded:
                raise DDPXError(f"{path} is not a Lightning checkpoint: it has no state_dict.")
        except DDPXError as error:
            return error
        return loaded

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """Rank 0 reads a file and sends it on, so hosts need not share a disk. All read a folder."""
        compile_stats.checkpoints.note(checkpoint_path)
        self._own_io.wait()
        self._loaded_path, spec = os.fspath(checkpoint_path), self._session and self._session.model.spec
        loaded: Any
        located = (
            self._own_io.locate(checkpoint_path) if spec and self.checkpoint_io is self._own_io else None
        )
        if spec and located and self.broadcast(self.is_global_zero and is_folder(located)):
            loaded = scatter.parts_of_folder(located, weights_only is not False, spec)
        else:
            loaded = self._read_whole(checkpoint_path, weights_only) if self.is_global_zero else None
            loaded = scatter.parts_of_whole(loaded, spec) if spec else self.broadcast(loaded)
        if isinstance(loaded, DDPXError):
            raise loaded
        if self._session is not None and self._session.is_fitting:
            self._session.resume(loaded.get(KEY, {}), self._loaded_path)
        return loaded

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._session is not None:
            self._session.model.prepare_to_load()
            adapter_state.on_load(self._session.trainer.lightning_module, checkpoint)
        with self._naming_the_file("is from another model"):
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        with self._naming_the_file("is from other optimizers"):
            for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
                for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
                    if lacking := optimizer.defaults.keys() & group.keys() - saved.keys():
                        raise ValueError(f"{type(optimizer).__name__} needs {', '.join(sorted(lacking))}")
                optimizer.load_state_dict(state)

    @contextlib.contextmanager
    def _naming_the_file(self, fault: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            raise DDPXError(f"The checkpoint {self._loaded_path} {fault}: {error}") from error

    # Taking down

    def on_train_end(self) -> None:
        requeue.note_finished_fit(self._running.trainer)
        self._running.backend.wait()
        self.last_report = self._running.report()
        if self.is_global_zero:
            report.show(self.last_report)

    def on_exception(self, exception: BaseException) -> None:
        session = self._session
        if session is not None and session.group.size > 1 and not isinstance(exception, SIGTERMException):
            session.job.fail(exception)

    def teardown(self) -> None:
        session, self._session = self._session, None
        if session is None:
            return
        try:
            # After a failure, the device holds no values that could be read.
            is_lost = session.trainer.interrupted and session.backend.is_lost
            if not session.job.has_failed and not is_lost:
                if not session.is_fitting and not session.trainer.interrupted:
                    session.backend.wait()
                    self.last_report = report.followed_by(self.last_report, session.report())
                self._last_resume_state = session.finish() or self._last_resume_state
                batch_norm.revert(session.trainer.lightning_module)
                # `cpu()` would gather each sharded parameter, which `to` leaves where it is.
                module = session.trainer.lightning_module
                session.loops.changes.set(module, "cpu", functools.partial(module.to, "cpu"))
                super(ParallelStrategy, self).teardown()
        finally:
            session.loops.restore()
            self.checkpoint_io.teardown()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_session": None, "_group": None}
