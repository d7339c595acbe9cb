"""Data-parallel PyTorch training on XLA: the same numbers as DDP, in one compiled step.

Importing ddpx starts no runtime and does not import torch. Each name loads when it is first used.
"""

import importlib as _importlib
import typing as _typing

from ddpx.backends.xla import on_import as _on_import
from ddpx.errors import DDPXError
from ddpx.host.imports import when_imported as _when_imported

if _typing.TYPE_CHECKING:
    from ddpx.api import compile, init, launch
    from ddpx.collate import PaddingCollate
    from ddpx.collectives.mesh import device_mesh
    from ddpx.collectives.uneven import all_gather_uneven
    from ddpx.lightning.strategy import DDPXStrategy
    from ddpx.losses import linear_cross_entropy
    from ddpx.parallel.ddp import DistributedDataParallel, shard_optimizer

__version__ = "0.1.0"
__all__ = [
    "DDPXError",
    "DDPXStrategy",
    "DistributedDataParallel",
    "PaddingCollate",
    "all_gather_uneven",
    "compile",
    "device_mesh",
    "init",
    "launch",
    "linear_cross_entropy",
    "shard_optimizer",
]
_HOMES = {
    "DDPXStrategy": "lightning.strategy",
    "DistributedDataParallel": "parallel.ddp",
    "PaddingCollate": "collate",
    "all_gather_uneven": "collectives.uneven",
    "compile": "api",
    "device_mesh": "collectives.mesh",
    "init": "api",
    "launch": "api",
    "linear_cross_entropy": "losses",
    "shard_optimizer": "parallel.ddp",
}


def __getattr__(name: str) -> _typing.Any:
    if name == "weights":
        return _importlib.import_module("ddpx.weights")
    if name not in _HOMES:
        raise AttributeError(f"module 'ddpx' has no attribute {name!r}")
    return getattr(_importlib.import_module(f"ddpx.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def _register_with_lightning() -> None:
    _importlib.import_module("ddpx.lightning.registration").strategies.keep()


def _register_with_pytorch_lightning() -> None:
    # `lightning` brings this package along, at any version. One that ddpx does not know must still import.
    if _importlib.import_module("pytorch_lightning").__version__.startswith("2.6."):
        _importlib.import_module("ddpx.pytorch_lightning.registration").strategies.keep()


def _record_constructors() -> None:
    _importlib.import_module("ddpx.parallel.fsdp.meta_recording").recording.keep()


_on_import.prepare()
_when_imported("torch.utils._device", _record_constructors)
_when_imported("lightning.pytorch", _register_with_lightning)
_when_imported("pytorch_lightning", _register_with_pytorch_lightning)
