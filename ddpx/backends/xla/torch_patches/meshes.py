"""Make torch's own `DeviceMesh` and DTensor work with XLA tensors."""

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_module, distribute_tensor

from ddpx.backends.xla.transports.functional import functionalized
from ddpx.patches import Changes, Span, patch


@patch(
    "XLA meshes, from the first `ddpx.device_mesh`",
    Span.PROCESS,
    "torch takes an XLA mesh for one of torch_xla's SPMD mode: it makes no groups, and turns that mode on",
)
def xla_as_any_device(changes: Changes) -> None:
    # Each of these functions has one test for "xla". Changing its constant reaches earlier importers too.
    for function in (DeviceMesh.__init__, distribute_tensor, distribute_module):
        code = function.__code__
        changes.callback(setattr, function, "__code__", code)
        function.__code__ = code.replace(co_consts=tuple("spmd" if c == "xla" else c for c in code.co_consts))
    changes.wrap(DTensor._op_dispatcher, "dispatch", functionalized)
