"""Device meshes on which torch's own DTensor works with XLA tensors."""

import functools
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_module, distribute_tensor

from ddpx.collectives import job
from ddpx.collectives.functional import functionalized
from ddpx.errors import DDPXError


@functools.cache
def _treat_xla_as_any_device() -> None:
    """torch takes an XLA mesh for one of torch_xla's SPMD mode: it makes no groups, and turns that mode on.

    Each of these functions has one test for "xla". Changing its constant reaches earlier importers too.
    """
    for function in (DeviceMesh.__init__, distribute_tensor, distribute_module):
        code = function.__code__
        function.__code__ = code.replace(co_consts=tuple("spmd" if c == "xla" else c for c in code.co_consts))
    dispatcher = DTensor._op_dispatcher
    dispatcher.dispatch = functionalized(dispatcher.dispatch)  # type: ignore[method-assign]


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
    _treat_xla_as_any_device()
    return DeviceMesh("xla", layout, mesh_dim_names=mesh_dim_names)
