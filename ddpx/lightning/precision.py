"""Lightning's own precision plugins, with clipping that knows of sharding and skipped steps."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch.plugins import precision as stock
from lightning.pytorch.plugins.precision import DoublePrecision, HalfPrecision, Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch.optim import Optimizer

from ddpx import trace
from ddpx.errors import DDPXError

__replay_scope__ = "observed"


class FullPrecision(Precision):
    # Called with the gradients' norm before each clipping. A hook could see it only with whole gradients.
    on_gradient_norm: Callable[[Any], None] | None = None

    def clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        from ddpx.optim import updates

        optimizer = getattr(optimizer, "optimizer", optimizer)
        if self.on_gradient_norm is not None and (norm := updates.gradient_norm(optimizer)) is not None:
            trace.call(self.on_gradient_norm, norm)
        if clip_val > 0:
            by_norm = gradient_clip_algorithm == GradClipAlgorithmType.NORM
            updates.clip(optimizer, clip_val, by_norm)


class MixedBfloat16(FullPrecision, stock.MixedPrecision):
    def __init__(self) -> None:
        super().__init__("bf16-mixed", "xla")


class TrueBfloat16(FullPrecision, HalfPrecision):
    def __init__(self) -> None:
        super().__init__("bf16-true")


class TrueFloat64(FullPrecision, DoublePrecision):
    pass


class MixedPrecision(FullPrecision, stock.MixedPrecision):
    """float16. A checkpoint holds the scaler's state under this class's name, which is Lightning's own."""

    def __init__(self, scaler: Any = None) -> None:
        super().__init__("16-mixed", "xla", loss_scaler(scaler))

    def clip_gradients(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if getattr(optimizer, "_step_supports_amp_scaling", False):  # Lightning leaves those scaled.
            self.scaler.unscale_(optimizer)  # type: ignore[union-attr]
        super().clip_gradients(optimizer, *args, **kwargs)

    def teardown(self) -> None:
        self.load_state_dict(self.state_dict())


def loss_scaler(given: Any) -> Any:
    """A `LossScaler` with the settings of the user's `GradScaler`, if there is one."""
    from ddpx.parallel.scaler import LossScaler

    if given is not None and not given.is_enabled():
        raise DDPXError('The GradScaler is disabled, as one for "cuda" is without CUDA. Make it for "cpu".')
    return LossScaler(given and given.state_dict())


_PLUGINS = {
    "32-true": FullPrecision,
    "bf16-mixed": MixedBfloat16,
    "bf16-true": TrueBfloat16,
    "16-mixed": MixedPrecision,
    "64-true": TrueFloat64,
}


def check_precision(name: str, kind: str, device_type: str) -> None:
    if name not in (names := [each for each in _PLUGINS if each != "64-true" or device_type != "xla"]):
        raise DDPXError(f"ddpx does not support precision={name!r}. Use one of {', '.join(names)}.")
    if name == "16-mixed" and kind == "tpu":
        raise DDPXError("precision='16-mixed' needs float16, which a TPU lacks. Use 'bf16-mixed'.")


def refuse_custom(plugin: Any, known: tuple[type, ...]) -> None:
    if type(plugin) not in known:
        raise DDPXError(f"ddpx cannot use the plugin {type(plugin).__name__}. Pass precision= instead.")


def precision_for(requested: str | Precision, kind: str, device_type: str) -> Precision:
    if isinstance(requested, Precision) and not isinstance(requested, FullPrecision):
        refuse_custom(requested, (Precision, stock.MixedPrecision, HalfPrecision, DoublePrecision))
    name = requested if isinstance(requested, str) else requested.precision
    check_precision(name, kind, device_type)
    if isinstance(requested, FullPrecision):
        plugin = requested
    elif name == "16-mixed":
        plugin = MixedPrecision(getattr(requested, "scaler", None))
    else:
        plugin = _PLUGINS[name]()
    if isinstance(plugin, stock.MixedPrecision):
        plugin.device = device_type
    return plugin
