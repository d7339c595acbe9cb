"""Data-parallel PyTorch training on XLA: the same numbers as DDP, in one compiled step."""

from ddpx.errors import DDPXError
from ddpx.runtime import hardware as _hardware

__version__ = "0.1.0"
__all__ = ["DDPXError"]

_hardware.prevent_metadata_query()
_hardware.load_libpython()
