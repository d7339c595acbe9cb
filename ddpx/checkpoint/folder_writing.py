"""Write a sharded checkpoint whole, or not at all.

Each rank writes its parts into a hidden folder, and leaves a note there. The first rank waits for the notes,
adds the index, and renames the folder. None of that is a collective, so it can run in the background.
"""

import json
import os
import pickle
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddpx.checkpoint.folder_format import FOLDER_VERSION, REST, SUMS, checksum, synced, unpickle
from ddpx.checkpoint.reading import KEY
from ddpx.checkpoint.writing import replace, snapshot
from ddpx.collectives import job
from ddpx.collectives.group import Group
from ddpx.collectives.sharded import Sharded
from ddpx.errors import DDPXError
from ddpx.nested import map_tensors


def _keys(checkpoint: dict[str, Any], names: list[list[str]]) -> dict[int, list[tuple[str, ...]]]:
    """The paths to each tensor of the model and of the optimizers, by the parameters' names."""
    paths: dict[tuple[str, ...], Any] = {("state_dict", k): v for k, v in checkpoint["state_dict"].items()}
    for number, saved in enumerate(checkpoint.get("optimizer_states", ())):
        for index, state in saved["state"].items():
            place = "optimizer_states", str(number), "state", names[number][index]
            paths |= {(*place, name): value for name, value in state.items()}
    keys: dict[int, list[tuple[str, ...]]] = {}
    for path, value in paths.items():
        keys.setdefault(id(value), []).append(path)
    return keys


def _on_host(tensor: Tensor, read: Callable[..., list[Tensor]]) -> Tensor:
    """A copy, since training goes on."""
    if not isinstance(tensor, Sharded):
        return tensor.detach().clone() if tensor.is_cpu else read([tensor])[0]
    if not tensor.is_entire:
        return tensor.on_host()
    return Sharded.of(_on_host(tensor.part(), read), tensor.shape, tensor.shards)


def _is_mine(tensor: Tensor, rank: int) -> bool:
    return tensor.shards.replicas.index == 0 if isinstance(tensor, Sharded) else rank == 0


def _open_folder(target: Path, group: Group | None) -> Path:
    folder, token = target.with_name(f".{target.name}.partial"), uuid.uuid4().hex
    fault = None
    if group is None or group.index == 0:
        try:
            shutil.rmtree(folder, ignore_errors=True) if folder.is_dir() else folder.unlink(missing_ok=True)
            (folder / token).mkdir(parents=True)
        except OSError as error:
            fault = str(error)
    if group is not None:
        token, fault = group.broadcast_object((token, fault))
        sees = group.gather_objects((folder / token).is_dir(), "saving a checkpoint")
        if not fault and not all(sees):
            fault = (
                f"rank {sees.index(False)} does not share that disk. Use one that all do, or single_file=True"
            )
    if fault:
        raise DDPXError(f"Could not write the checkpoint {target}: {fault}. Any earlier one is unchanged.")
    return folder / token


def begin(
    checkpoint: dict[str, Any], own: dict[str, Any], names: list[list[str]], path: Any, group: Group | None
) -> Callable[[], None]:
    """Every rank calls this, and then the result. `names` are those of each optimizer's parameters."""
    if "://" in os.fspath(path):
        raise DDPXError(f"A sharded checkpoint needs a folder on a disk, not {path}. Set single_file=True.")
    target, keys = Path(path).absolute(), _keys(checkpoint, names)
    rank, size, read = (group.index, group.size, group.backend.read) if group else (0, 1, list)
    paths: list[tuple[str, ...]] = []
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> Tensor:
        if not keys.get(id(tensor)) and not isinstance(tensor, Sharded) and not tensor.is_meta:
            return tensor
        paths.append(keys[id(tensor)].pop(0) if keys.get(id(tensor)) else ("other", str(len(paths))))
        if (isinstance(tensor, Sharded) or rank == 0) and _is_mine(copy := _on_host(tensor, read), rank):
            tensors[".".join(paths[-1])] = copy
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    outline = map_tensors(checkpoint, set_aside)
    own = own | {"folder_version": FOLDER_VERSION, "stored": [".".join(each) for each in paths]}
    rest = snapshot(outline, own, read) if rank == 0 else {KEY: own}
    notes = _open_folder(target, group)

    def write() -> None:
        try:
            _write_own(tensors, notes, rank, size)
            if rank == 0:
                _finish(rest, paths, notes, size)
                replace(notes.parent, target)
        except Exception as error:
            message = f"Could not write the checkpoint {target}: {error}. Any earlier one is unchanged."
            if rank == 0:
                shutil.rmtree(notes.parent, ignore_errors=True)
            elif notes.is_dir():
                (notes / f"{rank}.failed").touch()
            raise DDPXError(message) from error

    return write


def _write_own(tensors: dict[str, Tensor], notes: Path, rank: int, size: int) -> None:
    from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, SavePlan
    from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

    # No copying ahead, which would start CUDA.
    writer, planner = (
        FileSystemWriter(notes.parent, per_thread_copy_ahead=0),
        DefaultSavePlanner(False, False),
    )
    planner.set_up_planner(tensors)
    plans = [
        create_default_local_save_plan(tensors, True) if i == rank else SavePlan([]) for i in range(size)
    ]
    plan = writer.prepare_global_plan(plans)[rank]
    results = writer.write_data(plan, planner).wait() if plan.items else []
    sums = {name: checksum(notes.parent / name) for name in {r.storage_data.relative_path for r in results}}
    with synced(notes / f"{rank}.done") as file:
        pickle.dump((plan.items, results, sums), file)


def _await_note(notes: Path, rank: int) -> Any:
    joined, started = job.current_or_none(), time.monotonic()
    while not (notes / f"{rank}.done").exists():
        if (notes / f"{rank}.failed").exists():
            raise OSError(f"rank {rank} could not write its parts")
        if joined and (failure := joined.monitor.first_failure()) is not None:
            raise OSError(failure.reason)
        if joined and time.monotonic() - started > joined.timeout:
            raise OSError(f"rank {rank} did not write its parts in {joined.timeout:g} s")
        time.sleep(0.01)
    return unpickle(notes / f"{rank}.done")


def _finish(rest: dict[str, Any], paths: list[tuple[str, ...]], notes: Path, size: int) -> None:
    from torch.distributed.checkpoint import FileSystemWriter, Metadata, TensorStorageMetadata

    folder, (items, results, sums) = (
        notes.parent,
        zip(*(_await_note(notes, r) for r in range(size)), strict=True),
    )
    stored: dict[str, Any] = {}
    for item in (each for of_rank in items for each in of_rank):
        data = item.tensor_data
        stored.setdefault(item.index.fqn, TensorStorageMetadata(data.properties, data.size, []))
        stored[item.index.fqn].chunks.append(data.chunk)
    FileSystemWriter(folder).finish(Metadata(stored, {".".join(each): each for each in paths}), list(results))
    with synced(folder / REST) as file:
        torch.save(rest, file)
    listed = {name: checksum(folder / name) for name in (REST, ".metadata")}
    with synced(folder / SUMS) as file:
        file.write(
            json.dumps(listed | {name: each for of_rank in sums for name, each in of_rank.items()}).encode()
        )
    shutil.rmtree(notes)
