"""Hardware that is absent: its entries in /sys and /dev, and OpenXLA's CPU plugin in place of its own."""

import ctypes
import importlib.util
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader
from torch_xla._internal import tpu

from ddpx.runtime import hardware, pjrt_table

V3, V5E, TPU7X = "0x0027", "0x0063", "0x0076"
_EXECUTE, _OPTIONS_OFFSET, _NEWER_OPTIONS_SIZE = 60, 24, 112


def tpu_chips(count, model=V5E, set_attribute=setattr, folder=None):
    bus = Path(folder or tempfile.mkdtemp(dir="."))
    for index, (vendor, device) in enumerate([("0x1ae0", "0x0042"), *[("0x1ae0", model)] * count]):
        (bus / str(index)).mkdir()
        (bus / str(index) / "vendor").write_text(f"{vendor}\n")
        (bus / str(index) / "device").write_text(f"{device}\n")
    set_attribute(hardware, "_PCI_DEVICES", bus)
    set_attribute(tpu, "num_available_chips", lambda: count)


def gpus(count):
    hardware._DEVICE_FILES = Path(tempfile.mkdtemp(dir="."))
    for name in ("nvidiactl", *(f"nvidia{index}" for index in range(count))):
        (hardware._DEVICE_FILES / name).touch()


def stand_in_plugin(plugin_class):
    """Its path. It speaks a newer PJRT than torch_xla, whose options for a launch it finds too short."""
    (package,) = importlib.util.find_spec("xla_plugins.xla_cpu_pjrt").submodule_search_locations
    path = str(Path(package, "xla_cpu_pjrt.so"))

    create_options = plugin_class.client_create_options
    plugin_class.client_create_options = lambda self: create_options(self) | {"cpu_device_count": 1}

    def execute(address):
        options = ctypes.c_void_p.from_address(address + _OPTIONS_OFFSET)
        short, padded = options.value, ctypes.create_string_buffer(_NEWER_OPTIONS_SIZE)
        ctypes.memmove(padded, short, ctypes.c_size_t.from_address(short).value)
        ctypes.c_size_t.from_buffer(padded).value = _NEWER_OPTIONS_SIZE
        options.value = ctypes.addressof(padded)
        try:
            return original(address)
        finally:
            options.value = short

    original = pjrt_table.replace(path, _EXECUTE, execute)
    return path


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.dtypes = set()

    def training_step(self, batch, batch_idx):
        output = self.layers(batch)
        self.dtypes.add(output.dtype)
        return (output.float() - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def train_dataloader(self):
        return DataLoader(torch.linspace(-1, 1, 96).view(24, 4), batch_size=6)


def trainer(**options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return pl.Trainer(max_epochs=1, **quiet, **options)


def fit(**options):
    """The weights after an epoch, and the dtypes that the layers computed in."""
    module = Regression()
    trainer(use_distributed_sampler=False, **options).fit(module)
    return [parameter.detach().cpu() for parameter in module.parameters()], module.dtypes
