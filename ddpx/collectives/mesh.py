"""Device meshes on which torch's own DTensor works with the back end's tensors."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from ddpx.collectives import job
from ddpx.errors import DDPXError


def device_mesh(ranks: Any, mesh_dim_names: tuple[str, ...] | None = None) -> DeviceMesh:
    """A `DeviceMesh` over `ranks`, nested lists for more dimensions. Every rank calls this, outsiders too."""
    world = job.current().world
    layout = torch.as_tensor(ranks, dtype=torch.int, device="cpu")
    listed = layout.flatten().tolist()
    if not listed or len(set(listed)) != len(listed) or not set(listed) <= set(world.ranks):
        raise DDPXError(f"device_mesh({layout.tolist()}) needs distinct ranks from 0 to {world.size - 1}.")
    # A process group orders its members by rank, so any other order would put shards in the wrong place.
    if any((layout.diff(dim=dim) < 0).any() for dim in range(layout.dim())):
        raise DDPXError(f"device_mesh({layout.tolist()}) needs ranks that rise along every dimension.")
    return DeviceMesh(world.backend.mesh_type(), layout, mesh_dim_names=mesh_dim_names)
