"""Decides whose Python the observer follows.

A module of ddpx says so itself, as in `__replay_scope__ = "trusted"`, so that its scope moves with the file.
One that says nothing has its package's scope. Other libraries' modules are listed here by name.
"""

import enum
import functools
import sys
from collections.abc import Mapping
from typing import Any


class Scope(enum.Enum):
    # The user's code and that of libraries, whoever calls it.
    OBSERVED = "observed"
    # Helpers, which are followed if their caller is.
    INHERITED = "inherited"
    # What it does follows from its arguments and torch's settings, or it tells `ddpx.trace` otherwise.
    TRUSTED = "trusted"


# The longest name that matches decides.
_PACKAGES = {
    Scope.INHERITED: "ddpx torch torch_xla numpy jax jaxlib typing_extensions namedtuple",
    Scope.OBSERVED: "torch.nn.modules torch.nn.utils torch.nn.parallel torch.optim torch.distributions",
    Scope.TRUSTED: """
        torch._tensor torch._ops torch._library torch._VF torch.overrides torch.autograd
        torch.amp.autocast_mode torch.functional torch.nn.functional torch.nn.utils.clip_grad
        torch.backends.mha torch.distributed torch.utils.checkpoint torch.utils._device
        torch._compile torch._dynamo.eval_frame
    """,
}
SCOPES = {name: scope for scope, names in _PACKAGES.items() for name in names.split()}

# The first two load a driver to ask about the hardware. The last hashes all of a metric's state whenever
# modules are walked, which decides nothing.
TRUSTED_FUNCTIONS = frozenset(
    [
        ("torch.cuda", "is_available"),
        ("torch.cuda", "device_count"),
        ("torchmetrics.metric", "Metric.__hash__"),
    ]
)


def scope_of(namespace: Mapping[str, Any]) -> Scope:
    """The scope of the code that has these globals."""
    return _scope_of_module(namespace.get("__name__") or "", namespace.get("__replay_scope__"))


@functools.cache
def _scope_of_module(name: str, declared: str | None) -> Scope:
    if declared is not None:
        return Scope(declared)
    if (listed := SCOPES.get("namedtuple" if name.startswith("namedtuple_") else name)) is not None:
        return listed
    if package := name.rpartition(".")[0]:
        parent = sys.modules.get(package) if package.startswith("ddpx.") else None
        return _scope_of_module(package, getattr(parent, "__replay_scope__", None))
    return Scope.INHERITED if name in sys.stdlib_module_names else Scope.OBSERVED
