"""OpenXLA's CPU plugin in the place of an accelerator's.

torch_xla chooses some lowerings by the platform's name, so only a client of that name traces what the
accelerator would.
"""

import functools
import importlib.util
from pathlib import Path

from ddpx.backends.xla.runtime import pjrt_table

_PACKAGE = "xla_plugins.xla_cpu_pjrt"
CLIENT_OPTIONS = {"cpu_device_count": 1}


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("xla_plugins", _PACKAGE)))


@functools.cache
def library() -> str:
    """The plugin's path."""
    spec = importlib.util.find_spec(_PACKAGE)
    assert spec is not None and spec.origin is not None
    path = str(Path(spec.origin).with_name("xla_cpu_pjrt.so"))
    pjrt_table.pad_launch_options(path)
    return path


def choose(platform: str) -> None:
    """Have the client that starts next be the stand-in, under this platform's name."""
    import torch_xla.runtime as xr
    from torch_xla.experimental import plugins

    class Plugin(plugins.DevicePlugin):
        def library_path(self) -> str:
            return library()

        def client_create_options(self) -> dict[str, int]:
            return CLIENT_OPTIONS

    pjrt_table.rename_platform(library(), platform)
    plugins.use_dynamic_plugins()
    plugins.register_plugin("STAND_IN", Plugin())
    xr.set_device_type("STAND_IN")
