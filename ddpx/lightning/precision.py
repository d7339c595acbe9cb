"""Lightning's own precision plugins, with clipping that knows of layouts and skipped steps."""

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
        from ddpx.optim import updates

        if clip_val > 0:
            by_norm = gradient_clip_algorithm == GradClipAlgorithmType.NORM
            updates.clip(getattr(optimizer, "optimizer", optimizer), clip_val, by_norm)


class MixedBfloat16(FullPrecision, MixedPrecision):
    def __init__(self) -> None:
        super().__init__("bf16-mixed", "xla")


class TrueBfloat16(FullPrecision, HalfPrecision):
    def __init__(self) -> None:
        super().__init__("bf16-true")


_PLUGINS = {"32-true": FullPrecision, "bf16-mixed": MixedBfloat16, "bf16-true": TrueBfloat16}


def precision_for(requested: str | Precision, device_type: str) -> Precision:
    plugin = requested if isinstance(requested, FullPrecision) else _named(requested)
    if isinstance(plugin, MixedPrecision):
        plugin.device = device_type
    return plugin


def _named(requested: str | Precision) -> Precision:
    if isinstance(requested, Precision):
        if type(requested) not in (Precision, MixedPrecision, HalfPrecision):
            raise DDPXError(
                f"ddpx cannot use the plugin {type(requested).__name__}. Pass precision= instead."
            )
        requested = requested.precision
    if requested not in _PLUGINS:
        raise DDPXError(f"ddpx does not support precision={requested!r}. Use one of {', '.join(_PLUGINS)}.")
    return _PLUGINS[requested]()
