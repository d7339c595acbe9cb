"""Hardware that is absent: its entries in /sys and /dev, and OpenXLA's CPU plugin in place of its own."""

import os
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader
from torch_xla._internal import tpu

from ddpx import api
from ddpx.backends.xla.devices import gpu
from ddpx.backends.xla.runtime import cuda_plugin, pjrt_table, stand_in
from ddpx.host import hardware

V3, V5E, TPU7X = "0x0027", "0x0063", "0x0076"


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


def _stand_in_for(plugin_class):
    create_options = plugin_class.client_create_options
    plugin_class.client_create_options = lambda self: create_options(self) | stand_in.CLIENT_OPTIONS
    os.environ.update(XDG_CACHE_HOME=os.getcwd(), DDPX_CACHE_DIR="")
    return stand_in.library()


def use_tpu_stand_in():
    """Give this process a host with one chip. Its files go to the current folder."""
    tpu_chips(1)
    os.environ["TPU_LIBRARY_PATH"] = _stand_in_for(tpu.TpuPlugin)
    pjrt_table.rename_platform(stand_in.library(), "tpu")


def use_gpu_stand_in(count=1):
    gpus(count)
    path = _stand_in_for(gpu._Plugin)
    cuda_plugin.library = lambda: path


STAND_INS = {"cpu": lambda: None, "tpu": use_tpu_stand_in, "gpu": use_gpu_stand_in}


def start_for_comparing(kind):
    """Start a device, or its stand-in, for many small graphs that each run once."""
    flags = [
        # These spare LLVM's work, which is most of the time, and leave the lowerings and XLA's passes.
        "--xla_backend_optimization_level=0",
        "--xla_cpu_parallel_codegen_split_count=1",
        "--xla_cpu_use_fusion_emitters=false",
        # As ddpx sets it on a CPU. The stand-ins compute on one too.
        "--xla_cpu_enable_fast_min_max=false",
    ]
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
    STAND_INS[kind]()
    return api.init(kind)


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
