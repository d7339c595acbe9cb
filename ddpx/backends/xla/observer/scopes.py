"""Whose Python is followed."""

import enum
import functools
import sys


class Scope(enum.Enum):
    # The user's code and that of libraries, whoever calls it.
    OBSERVED = enum.auto()
    # Helpers, which are followed if their caller is.
    INHERITED = enum.auto()
    # What it does follows from its arguments and torch's settings, or it tells `ddpx.trace` otherwise.
    TRUSTED = enum.auto()


_OF_LIGHTNING = {
    Scope.TRUSTED: "results steps named_sync shares stand_by",
    Scope.OBSERVED: "strategy precision fabric_strategy",
}
# The longest name that matches decides.
_PACKAGES = {
    Scope.INHERITED: """
        torch torch_xla numpy jax jaxlib typing_extensions namedtuple
        ddpx ddpx.backends.xla.generator ddpx.backends.xla.torch_patches.generator_objects
    """,
    Scope.OBSERVED: """
        torch.nn.modules torch.nn.utils torch.nn.parallel torch.optim torch.distributions
        ddpx.parallel.ddp ddpx.parallel.batch_norm ddpx.libraries.torchmetrics
    """,
    Scope.TRUSTED: """
        torch._tensor torch._ops torch._library torch._VF torch.overrides torch.autograd
        torch.amp.autocast_mode torch.functional torch.nn.functional torch.nn.utils.clip_grad
        torch.backends.mha torch.distributed torch.utils.checkpoint torch.utils._device
        torch._compile torch._dynamo.eval_frame
        ddpx.backends.xla ddpx.optim ddpx.parallel ddpx.collectives ddpx.trace ddpx.transport
        ddpx.api ddpx.patches ddpx.hollow ddpx.losses
    """,
}
_SCOPES = {name: scope for scope, names in _PACKAGES.items() for name in names.split()} | {
    f"ddpx.{package}.{name}": scope
    for package in ("lightning", "pytorch_lightning")
    for scope, names in _OF_LIGHTNING.items()
    for name in names.split()
}

# The first two load a driver to ask about the hardware. The last hashes all of a metric's state whenever
# modules are walked, which decides nothing.
TRUSTED_FUNCTIONS = frozenset(
    [
        ("torch.cuda", "is_available"),
        ("torch.cuda", "device_count"),
        ("torchmetrics.metric", "Metric.__hash__"),
    ]
)


@functools.cache
def scope_of(module: str | None) -> Scope:
    name = "namedtuple" if (module or "").startswith("namedtuple_") else module or ""
    while name not in _SCOPES and "." in name:
        name = name.rpartition(".")[0]
    return _SCOPES.get(name, Scope.INHERITED if name in sys.stdlib_module_names else Scope.OBSERVED)
