"""Device meshes on which torch's own DTensor works with XLA tensors."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from ddpx.collectives import job
from ddpx.errors import DDPXError


def _set_up_groups_for_xla() -> None:
    """torch skips the process groups of an XLA mesh, so build each one as a CPU mesh and relabel it.

    This covers the meshes that torch makes itself, such as `mesh["dp"]`.
    """
    original = DeviceMesh.__init__
    if getattr(original, "sets_up_xla", False):
        return

    def initialize(mesh: DeviceMesh, device_type: str, *args: Any, **kwargs: Any) -> None:
        original(mesh, "cpu" if device_type == "xla" else device_type, *args, **kwargs)
        mesh.device_type = device_type

    initialize.sets_up_xla = True  # type: ignore[attr-defined]
    DeviceMesh.__init__ = initialize  # type: ignore[method-assign,assignment]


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
    _set_up_groups_for_xla()
    return DeviceMesh("xla", layout, mesh_dim_names=mesh_dim_names)
