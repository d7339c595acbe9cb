"""What this host has, found without importing torch or touching the network."""

import ctypes
import os
import sys
import sysconfig
from pathlib import Path

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
_TPU_MODELS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def tpu_chips() -> int:
    """Count TPU chips on the PCI bus, as torch_xla does."""
    return sum(
        vendor.read_text().strip() == _GOOGLE
        and (vendor.parent / "device").read_text().strip() in _TPU_MODELS
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )


def prevent_metadata_query() -> None:
    """Keep torch_xla from asking a cloud metadata server which TPU a host without one has."""
    if tpu_chips() == 0:
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
        # Without a type to parse, torch_xla raises a TypeError instead.
        os.environ["TPU_ACCELERATOR_TYPE"] = os.environ.get("TPU_ACCELERATOR_TYPE") or "v4-8"


def load_libpython() -> None:
    """Load the shared libpython that torch_xla links to: pyenv, uv and conda hide theirs from the loader."""
    name = f"libpython{sys.version_info.major}.{sys.version_info.minor}.so.1.0"
    for folder in (sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix, "lib")):
        if folder and Path(folder, name).exists():
            ctypes.CDLL(str(Path(folder, name)))
            return
