"""`Fabric(strategy="ddpx")`: what `ddpx.init` and `DistributedDataParallel` do for a plain loop."""

import contextlib
from typing import Any

import torch
from lightning.fabric.plugins.precision import DoublePrecision, HalfPrecision, MixedPrecision, Precision
from lightning.fabric.strategies import ParallelStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from torch import Tensor, nn
from torch.optim import Optimizer

from ddpx import api, compile_stats, trace
from ddpx.backends import registry
from ddpx.checkpoint.reading import KEY
from ddpx.checkpoint.writing import snapshot
from ddpx.errors import DDPXError
from ddpx.lightning import precision
from ddpx.lightning.accelerator import DDPXAccelerator
from ddpx.lightning.checkpoints import AtomicCheckpointIO
from ddpx.lightning.launcher import Launcher
from ddpx.lightning.options import StrategyOptions
from ddpx.lightning.ranks import Ranks
from ddpx.optim.updates import parameters_of
from ddpx.parallel.ddp import DistributedDataParallel, shard_optimizer

__replay_scope__ = "observed"

_OF_A_TRAINER = (
    "skip_nonfinite",
    "async_save",
    "hlo_dir",
    "profile_dir",
    "pad_to_buckets",
    "fsdp",
    "activation_checkpointing",
    "single_file",
)


class _NoSync(_BackwardSyncControl):
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[Any]:
        assert isinstance(module, DistributedDataParallel)
        return module.no_sync() if enabled else contextlib.nullcontext()


class _Files(AtomicCheckpointIO):
    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Fabric hands back each key that the caller did not ask for."""
        (checkpoint := super().load_checkpoint(*args, **kwargs)).pop(KEY, None)
        return checkpoint


def _require_finite(norm_type: float, norm: Tensor) -> None:
    if not norm.isfinite():
        raise RuntimeError(
            f"The gradients' total norm of order {norm_type} is non-finite, so they could not be clipped. "
            "To go on regardless, pass error_if_nonfinite=False."
        )


class FabricStrategy(Ranks, ParallelStrategy):  # type: ignore[misc]
    strategy_name = "ddpx"

    def __init__(self, options: StrategyOptions) -> None:
        super().__init__(checkpoint_io=None)
        if given := [name for name in _OF_A_TRAINER if getattr(options, name) not in (None, False)]:
            raise DDPXError(f"Under Fabric, {given[0]} has no effect. It is an option of a Trainer.")
        self.options = options
        self._backward_sync_control, self._files = _NoSync(), _Files()
        self._models: list[DistributedDataParallel] = []

    @property
    def checkpoint_io(self) -> Any:
        return self._checkpoint_io or self._files

    @checkpoint_io.setter
    def checkpoint_io(self, io: Any) -> None:
        self._checkpoint_io = io

    def precision_for(self, requested: str | Precision, accelerator: DDPXAccelerator) -> Precision:
        if isinstance(requested, Precision):
            precision.refuse_custom(requested, (Precision, MixedPrecision, HalfPrecision, DoublePrecision))
        name: Any = requested if isinstance(requested, str) else requested.precision
        device_type = registry.device_type(accelerator.backend, accelerator.kind)
        precision.check_precision(name, accelerator.kind, device_type)
        if name == "bf16-true":
            return HalfPrecision(name)
        if not name.endswith("mixed"):
            return Precision() if name == "32-true" else DoublePrecision()
        scaler = precision.loss_scaler(getattr(requested, "scaler", None)) if name == "16-mixed" else None
        return MixedPrecision(name, device_type, scaler)

    def _set_world_ranks(self) -> None:
        self.set_world_ranks()

    def _configure_launcher(self) -> None:
        self.prepare_to_launch()
        self._launcher = Launcher(self)

    def setup_environment(self) -> None:
        rank_info, backend = self.prepare_to_join()
        joined = api.start_for_good(backend, rank_info, **vars(self.options))
        self._group = joined.group([joined.rank_info.rank]) if rank_info.world_size == 1 else joined.world
        if self._group.size != joined.world.size:
            raise DDPXError(
                f"This process is one of {joined.world.size} ranks, so Fabric needs as many devices."
            )
        self.check_group_sizes()

    def module_init_context(self, empty_init: bool | None = None) -> contextlib.AbstractContextManager[Any]:
        """Layers are made on the CPU, where they draw the same weights as under DDP and compile nothing."""
        stack: Any = super().module_init_context(empty_init)
        stack.enter_context(torch.device("cpu"))
        return stack

    def module_to_device(self, module: nn.Module) -> None:
        module.to(self.root_device)

    def setup_module(self, module: nn.Module) -> nn.Module:
        options = self.options
        model = DistributedDataParallel(
            module, bucket_cap_mb=options.bucket_cap_mb, find_unused_parameters=options.find_unused_parameters
        )
        if options.zero:
            self._models.append(model)
        return model

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if self.options.zero:
            first = parameters_of(optimizer)[0]
            owners = [model for model in self._models if any(each is first for each in model.parameters())]
            if not owners:
                raise DDPXError("With ZeRO, set the model up before its optimizer, or with it.")
            shard_optimizer(optimizer, owners[-1], self.options.zero_group_size)
        return optimizer

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self.reduce(tensor, group, reduce_op)

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        norm = super().clip_gradients_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite=False)
        if error_if_nonfinite:
            trace.check_later(_require_finite, norm_type, norm)
        return norm

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return super().get_module_state_dict(_unwrapped(module))

    def load_module_state_dict(
        self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True
    ) -> None:
        super().load_module_state_dict(_unwrapped(module), state_dict, strict)

    def save_checkpoint(  # type: ignore[override]
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        converted = self._convert_stateful_objects_in_state(state, filter or {})
        if self.is_global_zero:
            read = self._group.backend.read if self._group else list
            own = {"world_size": self.world_size}
            self.checkpoint_io.save_checkpoint(snapshot(converted, own, read), path, storage_options)
        compile_stats.checkpoints.note(path)


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, DistributedDataParallel) else module
