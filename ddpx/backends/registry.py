"""Choose a back end by name, and refuse what it cannot do. Only `create` imports torch."""

import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ddpx.backends.xla.runtime import cuda_plugin
from ddpx.errors import DDPXError
from ddpx.host import hardware

if TYPE_CHECKING:
    from ddpx.backend import Backend

# The options of a compiled step, each with the one value that is also true of an eager step.
_OF_XLA = {"replay": False, "strict": False, "cpu_kernels": True, "hlo_dir": None, "cache_dir": None}
_USE_EAGER = (
    'The eager back end needs none: use strategy="ddpx_eager", backend="eager" or strategy.backend=eager.'
)


def check(name: str, options: Mapping[str, Any] = {}) -> None:
    if name not in ("xla", "eager"):
        raise DDPXError(f"backend={name!r} is not one of xla, eager.")
    if name == "xla" and importlib.util.find_spec("torch_xla") is None:
        raise DDPXError(f"The XLA back end needs torch_xla, which is not installed. {_USE_EAGER}")
    if not isinstance(replay := options.get("replay", False), bool) and replay != "auto":
        raise DDPXError(f'replay={replay!r} is not "auto", True or False.')
    given = {**options, "replay": replay is True}  # "auto" allows replay, and does not ask for it.
    refused = [f"{key}={given[key]!r}" for key, off in _OF_XLA.items() if given.get(key, off) != off]
    if name == "eager" and refused:
        raise DDPXError(f"The eager back end compiles nothing, so it cannot honour {', '.join(refused)}.")


def choose_device(name: str, requested: str) -> str:
    """Turn `auto`, `cpu`, `tpu` or `gpu` into a kind of device that this back end can drive here."""
    check(name)
    if name == "eager" and requested == "tpu":
        raise DDPXError("The eager back end cannot use a TPU. Use the XLA back end, or device=cpu.")
    if name == "eager" and requested == "auto":
        return "gpu" if hardware.gpus() else "cpu"
    kind = hardware.choose_device(requested)
    has_plugin = {"tpu": hardware.has_libtpu, "gpu": cuda_plugin.is_installed}.get(kind)
    if name == "xla" and has_plugin and not has_plugin():
        extra = cuda_plugin.extra() if kind == "gpu" else kind
        raise DDPXError(
            f"This host has a {kind.upper()}, but not its XLA plugin. "
            f"In the ddpx checkout run `pip install '.[{extra}]'`, or use device=cpu."
            + (f" {_USE_EAGER}" if kind == "gpu" else "")
        )
    return kind


def device_type(name: str, kind: str) -> str:
    """torch's word for the device."""
    return "xla" if name == "xla" else "cuda" if kind == "gpu" else "cpu"


def create(name: str, kind: str) -> "Backend":
    """The back end, not started."""
    if name == "eager":
        from ddpx.backends.native.backend import EagerBackend

        return EagerBackend(kind)
    try:
        importlib.import_module("torch_xla")
    except ImportError as error:
        raise DDPXError(
            f"torch_xla, which needs torch 2.9.0, does not load ({error}). {_USE_EAGER}"
        ) from error
    from ddpx.backends.xla import devices
    from ddpx.backends.xla.backend import XlaBackend

    return XlaBackend(devices.describe(kind))
