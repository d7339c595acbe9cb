"""Write a sharded checkpoint whole, or not at all.

Each rank writes its parts into a staging folder, and leaves a done marker there. Rank 0 waits for the
markers, adds the index, and publishes the folder. None of that is a collective, so it can run in a thread.
"""

import contextlib
import json
import pickle
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ddpx import storage
from ddpx.checkpoint.folder_format import FOLDER_VERSION, METADATA, REST, SUMS, checksum, unpickle
from ddpx.checkpoint.reading import KEY
from ddpx.checkpoint.staging import StagingFolder, staging_folder
from ddpx.checkpoint.writing import failure, snapshot, without_secrets
from ddpx.collectives import job
from ddpx.collectives.group import Group
from ddpx.nested import map_tensors
from ddpx.parallel.fsdp.tensor import ShardedTensor


def _keys(checkpoint: dict[str, Any], names: list[list[str]]) -> dict[int, list[tuple[str, ...]]]:
    """The paths to each tensor of the model and of the optimizers, by the parameters' names."""
    paths: dict[tuple[str, ...], Any] = {("state_dict", k): v for k, v in checkpoint["state_dict"].items()}
    for number, saved in enumerate(checkpoint.get("optimizer_states", ())):
        for index, state in saved["state"].items():
            prefix = "optimizer_states", str(number), "state", names[number][index]
            paths |= {(*prefix, name): value for name, value in state.items()}
    keys: dict[int, list[tuple[str, ...]]] = {}
    for path, value in paths.items():
        keys.setdefault(id(value), []).append(path)
    return keys


def _on_host(tensor: Tensor, read: Callable[..., list[Tensor]]) -> Tensor:
    """Copy a tensor to the host, since training changes it while it is written."""
    if not isinstance(tensor, ShardedTensor):
        return tensor.detach().clone() if tensor.is_cpu else read([tensor])[0]
    if not tensor.is_entire:
        return tensor.on_host()
    return ShardedTensor.of(_on_host(tensor.local_shard(), read), tensor.shape, tensor.spec)


def _is_mine(tensor: Tensor, rank: int) -> bool:
    return tensor.spec.replicate_group.index == 0 if isinstance(tensor, ShardedTensor) else rank == 0


def _open_staging(target: storage.Place, group: Group | None) -> StagingFolder:
    token, fault = uuid.uuid4().hex, None
    if group is None or group.index == 0:
        try:
            staging_folder(target, token).open()
        except OSError as error:
            fault = str(error)
    if group is not None:
        token, fault = group.broadcast_object((token, fault))
        sees = group.gather_objects(
            bool(fault) or staging_folder(target, token).markers.is_dir(), "saving a checkpoint"
        )
        if not all(sees):
            hint = "Use one that all do, a URL, or single_file=True"
            fault = f"rank {sees.index(False)} does not share that disk. {hint}"
    if fault:
        raise failure(target, fault)
    return staging_folder(target, token)


def begin(
    checkpoint: dict[str, Any],
    own: dict[str, Any],
    names: list[list[str]],
    target: storage.Place,
    group: Group | None,
) -> Callable[[], None]:
    """Return the function that finishes the save. Every rank calls both.

    `names` has the names of each optimizer's parameters.
    """
    keys = _keys(checkpoint, names)
    rank, size, read = (group.index, group.size, group.backend.read) if group else (0, 1, list)
    paths: list[tuple[str, ...]] = []
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> Tensor:
        if not keys.get(id(tensor)) and not isinstance(tensor, ShardedTensor) and not tensor.is_meta:
            return tensor
        paths.append(keys[id(tensor)].pop(0) if keys.get(id(tensor)) else ("other", str(len(paths))))
        if isinstance(tensor, ShardedTensor) or rank == 0:
            copy = _on_host(tensor, read)
            if _is_mine(copy, rank):
                tensors[".".join(paths[-1])] = copy
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    outline = map_tensors(checkpoint, set_aside)
    own = own | {"folder_version": FOLDER_VERSION, "stored": [".".join(each) for each in paths]}
    rest = snapshot(outline, own, read) if rank == 0 else {KEY: own}
    staging = _open_staging(target, group)

    def write() -> None:
        try:
            _write_own(tensors, staging, rank, size)
            if rank == 0:
                _finish(rest, paths, staging, size)
                staging.publish()
        except Exception as error:
            if rank == 0:
                staging.discard()
            else:
                with contextlib.suppress(OSError):
                    storage.write(staging.markers / f"{rank}.failed", b"")
            raise failure(target, error) from error

    return write


def _write_own(tensors: dict[str, Tensor], staging: StagingFolder, rank: int, size: int) -> None:
    from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, SavePlan
    from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

    planner = DefaultSavePlanner(False, False)
    planner.set_up_planner(tensors)
    plans = [
        create_default_local_save_plan(tensors, True) if i == rank else SavePlan([]) for i in range(size)
    ]
    with staging.adding() as folder:
        writer = FileSystemWriter(folder, per_thread_copy_ahead=0)  # Copying ahead would start CUDA.
        plan = writer.prepare_global_plan(plans)[rank]
        results = writer.write_data(plan, planner).wait() if plan.items else []
        sums = {name: checksum(folder / name) for name in {r.storage_data.relative_path for r in results}}
    storage.write(staging.markers / f"{rank}.done", pickle.dumps((plan.items, results, sums)))


def _await_marker(staging: StagingFolder, rank: int) -> Any:
    markers = staging.markers
    joined, started = job.current_or_none(), time.monotonic()
    while not (markers / f"{rank}.done").exists():
        if (markers / f"{rank}.failed").exists():
            raise OSError(f"rank {rank} could not write its parts")
        if joined and (departure := joined.monitor.first_failure()) is not None:
            raise OSError(departure.reason)
        if joined and time.monotonic() - started > joined.timeout:
            raise OSError(f"rank {rank} did not write its parts in {joined.timeout:g} s")
        time.sleep(staging.poll_seconds)
    return unpickle(markers / f"{rank}.done")


def _finish(rest: dict[str, Any], paths: list[tuple[str, ...]], staging: StagingFolder, size: int) -> None:
    from torch.distributed.checkpoint import FileSystemWriter, Metadata, TensorStorageMetadata

    items, results, sums = zip(*(_await_marker(staging, rank) for rank in range(size)), strict=True)
    stored: dict[str, Any] = {}
    for item in (each for of_rank in items for each in of_rank):
        data = item.tensor_data
        stored.setdefault(item.index.fqn, TensorStorageMetadata(data.properties, data.size, []))
        stored[item.index.fqn].chunks.append(data.chunk)
    with staging.adding() as folder:
        FileSystemWriter(folder).finish(
            Metadata(stored, {".".join(each): each for each in paths}), list(results)
        )
        with storage.writing(folder / REST) as file:
            torch.save(without_secrets(rest), file)
        listed = {name: checksum(folder / name) for name in (REST, METADATA)}
        listed |= {name: each for of_rank in sums for name, each in of_rank.items()}
        storage.write(folder / SUMS, json.dumps(listed).encode())
