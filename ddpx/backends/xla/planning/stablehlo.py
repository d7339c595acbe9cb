"""Trace a step as an accelerator would get it, and write it as StableHLO with what `run.py` needs."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch_xla

from ddpx.backends.xla.devices.cpu import Cpu
from ddpx.backends.xla.planning.dry_run import DryRun
from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.reads import DeviceAccess
from ddpx.collectives.job import Job


class ExportingDevice(Cpu):
    """Unlike a plan's, its tensors have values, since a graph's small inputs are stored."""

    has_collectives = True
    has_host_kernels = False

    def start(self, job: Job) -> None:
        super().start(job)
        lazy.follow_matmul_precision()


class Export(DryRun):
    """Takes the one graph of a step. Set `loss` within the step."""

    loss: torch.Tensor

    def __init__(self, access: DeviceAccess, path: Path, named: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self._access, self._path = access, path
        self._names = dict(zip(lazy.buffer_handles(list(named.values())), named, strict=True))
        self.stored: dict[str, Any] = {}
        self.description: dict[str, Any] = {}

    def __enter__(self) -> "Export":
        self._access.intercept = self.intercept
        return self

    def __exit__(self, *_: Any) -> None:
        self._access.intercept = None

    def on_graph(
        self, outputs: list[torch.Tensor], inputs: list[torch.Tensor], feeds: list[tuple[int, int]]
    ) -> None:
        assert not self.graphs, "The step has a graph break."
        self._path.write_bytes(torch_xla._XLAC._get_stablehlo(outputs, "", [], False))
        described = []
        for index, (tensor, handle) in enumerate(zip(inputs, lazy.buffer_handles(inputs), strict=True)):
            if (source := self._names.get(handle)) is None:
                (value,) = lazy.read_uploads([tensor])
                source = "stored" if value.any() else "zeros"
                if source == "stored":
                    self.stored[f"input{index}"] = np.array(value.tolist())
            dtype = str(tensor.dtype).removeprefix("torch.")
            described.append({"source": source, "shape": list(tensor.shape), "dtype": dtype})
        loss = list(map(lazy.creation_order, outputs)).index(lazy.creation_order(self.loss))
        self.description = {"inputs": described, "feeds": feeds, "loss": loss}
