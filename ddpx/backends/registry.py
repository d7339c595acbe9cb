"""Choose a back end by name, and refuse what it cannot do. Only `create` imports torch."""

import importlib.util
from collections.abc import Mapping
from importlib import metadata
from typing import TYPE_CHECKING, Any

from ddpx.backends.xla.runtime import cuda_plugin
from ddpx.errors import DDPXError
from ddpx.host import hardware

if TYPE_CHECKING:
    from ddpx.backend import Backend

NAMES = ("auto", "xla", "native", "eager")
# The options that a back end cannot honour, each with the one value that is true of it anyway.
_OF_XLA = {"cpu_kernels": True, "hlo_dir": None, "cache_dir": None}
_REFUSED: dict[str, tuple[str, dict[str, Any]]] = {
    "native": ("uses no XLA", _OF_XLA),
    "eager": ("compiles nothing", _OF_XLA | {"replay": False, "strict": False, "compile": False}),
}
_USE_NATIVE = (
    'The native back end needs none: use strategy="ddpx_native", backend="native" or strategy.backend=native.'
)


def check(name: str, options: Mapping[str, Any] = {}) -> None:
    if name not in NAMES:
        raise DDPXError(f"backend={name!r} is not one of {', '.join(NAMES)}.")
    if name == "xla" and importlib.util.find_spec("torch_xla") is None:
        raise DDPXError(f"The XLA back end needs torch_xla, which is not installed. {_USE_NATIVE}")
    if not isinstance(replay := options.get("replay", "auto"), bool) and replay != "auto":
        raise DDPXError(f'replay={replay!r} is not "auto", True or False.')
    if name == "native" and options.get("compile") and not replay:
        raise DDPXError(
            "compile=True compiles the graph that is replayed, so it cannot go with replay=False."
        )
    given = {**options, "replay": replay is True}  # "auto" allows replay, and does not ask for it.
    reason, refusing = _REFUSED.get(name, ("", {}))
    if refused := [f"{key}={given[key]!r}" for key, off in refusing.items() if given.get(key, off) != off]:
        raise DDPXError(f"The {name} back end {reason}, so it cannot honour {', '.join(refused)}.")


def fixed_options(name: str) -> dict[str, Any]:
    """The options that can have only one value on this back end."""
    return _REFUSED[name][1] if name in _REFUSED else {}


def why_not_xla(kind: str) -> str | None:
    """Why XLA cannot drive this kind of device here, if it cannot."""
    if importlib.util.find_spec("torch_xla") is None:
        return "torch_xla is not installed"
    built_for, present = (metadata.version(each).split(".")[:2] for each in ("torch_xla", "torch"))
    if built_for != present:
        return f"torch_xla needs torch {'.'.join(built_for)}"
    return "XLA has no plugin for this GPU" if kind == "gpu" and not cuda_plugin.is_installed() else None


def choose(name: str, requested: str) -> tuple[str, str]:
    """The back end and the kind of device, with each `auto` replaced by what this host offers."""
    check(name)
    if name in _REFUSED and requested == "tpu":
        raise DDPXError(f"The {name} back end cannot use a TPU. Use the XLA back end, or device=cpu.")
    if name in _REFUSED and requested == "auto":
        return name, "gpu" if hardware.gpus() else "cpu"
    kind = hardware.choose_device(requested)
    if name == "auto":
        check(name := "native" if kind != "tpu" and why_not_xla(kind) else "xla")
    has_plugin = {"tpu": hardware.has_libtpu, "gpu": cuda_plugin.is_installed}.get(kind)
    if name == "xla" and has_plugin and not has_plugin():
        extra = cuda_plugin.extra() if kind == "gpu" else kind
        raise DDPXError(
            f"This host has a {kind.upper()}, but not its XLA plugin. "
            f"In the ddpx checkout run `pip install '.[{extra}]'`, or use device=cpu."
            + (f" {_USE_NATIVE}" if kind == "gpu" else "")
        )
    return name, kind


def device_type(name: str, kind: str) -> str:
    """torch's word for the device."""
    if name == "xla":
        return "xla"
    return "cuda" if kind == "gpu" else "cpu"


def create(name: str, kind: str) -> "Backend":
    """The back end that `choose` gave, not started."""
    if name == "eager":
        from ddpx.backends.native.eager import EagerBackend

        return EagerBackend(kind)
    if name == "native":
        from ddpx.backends.native.backend import NativeBackend

        return NativeBackend(kind)
    try:
        importlib.import_module("torch_xla")
    except ImportError as error:
        raise DDPXError(
            f"torch_xla, which needs torch 2.9.0, does not load ({error}). {_USE_NATIVE}"
        ) from error
    from ddpx.backends.xla import devices
    from ddpx.backends.xla.backend import XlaBackend

    return XlaBackend(devices.describe(kind))
