"""`python -m ddpx.check --export`: a folder of training steps that runs wherever jax does."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ddpx
from ddpx import api
from ddpx.backends.xla.backend import XlaBackend
from ddpx.backends.xla.planning.exported import models, run
from ddpx.backends.xla.planning.stablehlo import Export, ExportingDevice
from ddpx.backends.xla.runtime import cuda_plugin
from ddpx.membership.identity import RankInfo

_SUFFIXES = {"32-true": "", "bf16-mixed": "-bf16"}


def _seeded(case: models.Case) -> dict[str, dict[str, Any]]:
    with torch.device("meta"):
        weights = {name: {"shape": list(each.shape)} for name, each in case.build().named_parameters()}
    is_text = len(case.batch) == 2
    inputs = {"shape": list(case.batch), "below": case.classes if is_text else None}
    targets = {"shape": list(case.batch if is_text else case.batch[:1]), "below": case.classes}
    return {**weights, "inputs": inputs, "targets": targets}


def _write_step(
    backend: XlaBackend, folder: Path, model: str, precision: str, values: dict[str, Any]
) -> dict[str, Any]:
    case, name = models.CASES[model], model + _SUFFIXES[precision]
    network, (inputs, targets) = models.build(case, values, "xla", precision)
    replica, optimizer = ddpx.DistributedDataParallel(network), case.optimizer(network.parameters())
    named = {**dict(network.named_parameters()), "inputs": inputs, "targets": targets}

    def step() -> None:
        loss = models.loss_of(replica, inputs, targets, precision)
        export.loss = models.update(loss, network.parameters(), optimizer)

    with Export(backend.access, folder / f"{name}.mlir", named) as export:
        ddpx.compile(step, replay=False)()
    for label, exactness in {} if case.is_large else (("eager", precision), ("exact", "float64")):
        result = run.eager_result(models, model, values, "cpu", exactness)
        export.stored |= {f"{label}_{key}": value for key, value in result.items()}
    np.savez_compressed(folder / f"{name}.npz", **export.stored)
    return {
        "name": name,
        "model": model,
        "precision": precision,
        "is_large": case.is_large,
    } | export.description


def write(folder: Path, chosen: Sequence[str] = tuple(models.CASES)) -> None:
    """Call this in a process of its own."""
    api.start_for_good(backend := XlaBackend(ExportingDevice()), RankInfo(), timeout=60)
    folder.mkdir(parents=True, exist_ok=True)
    cases = []
    for model in chosen:
        seeded = _seeded(models.CASES[model])
        values = {name: run.seeded(name, **recipe) for name, recipe in seeded.items()}
        cases += [
            _write_step(backend, folder, model, each, values) | {"seeded": seeded} for each in _SUFFIXES
        ]
    for module in (run, models):
        shutil.copy(str(module.__file__), folder)
    manifest = {
        "format_version": run.FORMAT_VERSION,
        "ddpx": ddpx.__version__,
        "flags": " ".join(cuda_plugin.FLAGS),
    }
    (folder / "steps.json").write_text(json.dumps(manifest | {"cases": cases}))
