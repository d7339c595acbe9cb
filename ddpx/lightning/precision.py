"""Lightning's own precision plugins, pointed at XLA, with clipping that knows of ZeRO and skipped steps."""

from lightning.pytorch.plugins.precision import HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch.optim import Optimizer

from ddpx.errors import DDPXError


class FullPrecision(Precision):
    def clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        from ddpx.step import optimizers

        optimizer = getattr(optimizer, "optimizer", optimizer)
        if clip_val > 0 and (update := optimizers.update_of(optimizer)) is not None:
            update.check_gradients(optimizer)
            parameters = [p for p in optimizers.parameters_of(optimizer) if p.grad is not None]
            if (sharding := update.state.sharding) and sharding.holds_only_shards_of(parameters):
                if gradient_clip_algorithm == GradClipAlgorithmType.NORM:
                    sharding.clip_by_norm(parameters, clip_val)
                else:
                    for parameter in parameters:
                        sharding.gradient_of(parameter).clamp_(-clip_val, clip_val)
                return
        Precision.clip_gradients(self, optimizer, clip_val, gradient_clip_algorithm)


class MixedBfloat16(FullPrecision, MixedPrecision):
    def __init__(self) -> None:
        super().__init__("bf16-mixed", "xla")


class TrueBfloat16(FullPrecision, HalfPrecision):
    def __init__(self) -> None:
        super().__init__("bf16-true")


_PLUGINS = {"32-true": FullPrecision, "bf16-mixed": MixedBfloat16, "bf16-true": TrueBfloat16}


def precision_for(requested: str | Precision) -> Precision:
    if isinstance(requested, FullPrecision):
        return requested
    if isinstance(requested, Precision):
        if type(requested) not in (Precision, MixedPrecision, HalfPrecision):
            raise DDPXError(
                f"ddpx cannot use the plugin {type(requested).__name__}. Pass precision= instead."
            )
        requested = requested.precision
    if requested not in _PLUGINS:
        raise DDPXError(f"ddpx does not support precision={requested!r}. Use one of {', '.join(_PLUGINS)}.")
    return _PLUGINS[requested]()
