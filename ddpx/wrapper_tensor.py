"""Tensors that hold no values of their own, and what ddpx's tensor subclasses need to know of any tensor."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ddpx.errors import DDPXError

__replay_scope__ = "trusted"


_METADATA_METHODS = """
    size dim ndimension numel nelement element_size stride storage_offset is_contiguous is_floating_point
    is_complex is_signed is_conj is_neg is_inference get_device __len__ __hash__ __dir__ requires_grad_
    detach_ retain_grad register_hook register_post_accumulate_grad_hook
"""
_METADATA = frozenset(getattr(Tensor, name) for name in _METADATA_METHODS.split())
_VIEW_PROPERTIES = frozenset(getattr(Tensor, name) for name in ("data", "T", "mT", "H", "mH", "real", "imag"))


def needs_no_values(func: Any) -> bool:
    """Whether a function that `__torch_function__` was given is only about a tensor's metadata."""
    if getattr(func, "__name__", None) in ("__get__", "__set__", "__delete__"):
        return getattr(func.__self__, "field", func.__self__) not in _VIEW_PROPERTIES
    return func in _METADATA


def storage_of(tensor: Tensor) -> Any:
    """An object that is the same for all tensors that share memory, and lives as long as the memory."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else tensor


def version_of(tensor: Tensor) -> int | None:
    """None for a tensor that was made in inference mode, which counts no writes."""
    return None if tensor.is_inference() else tensor._version


def has_strides(tensor: Tensor) -> bool:
    """False where views are emulated by functionalization, as on XLA, and say nothing about memory."""
    return not torch._is_functional_tensor(tensor)


class AroundField(property):
    """A field of `Tensor` with ddpx's own accessors. Replay's observer treats it as the field itself."""

    def __init__(
        self, field: Any, get: Callable[[Tensor], Any], assign: Callable[[Tensor, Any], None]
    ) -> None:
        super().__init__(get, assign)
        self.field = field


class WrapperTensor(Tensor):
    """A shape, dtype and device with no memory. A subclass implements its uses, and tells `ddpx.trace`."""

    # No buffer is behind it, so no step takes it for an input or an output.
    is_xla = False

    @classmethod
    def shaped(cls, shape: Any, dtype: torch.dtype, device: torch.device) -> Self:
        with torch._C.DisableTorchFunction():
            return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise DDPXError(f"{func} got a {cls.__name__} tensor from outside Python. Pass its clone().")
