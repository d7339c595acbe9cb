"""torch_xla's private calls, under names that say what they do."""

import contextlib
import itertools
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch_xla
from torch_xla.core import xla_builder

_xla = torch_xla._XLAC
_untraced_tensors = 0
_TRANSFER_BYTES = 2**26
# Taken before reads.py wraps them.
_discard, _read = _xla._clear_pending_irs, _xla._xla_get_cpu_tensors
_FUNCTIONALIZE = torch.DispatchKeySet(torch.DispatchKey.Functionalize)
storage_of: Callable[[torch.Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]
# How often it, or a view of its storage, has been changed in place.
writes_to: Callable[[torch.Tensor], int] = torch._functionalize_mutation_counter  # type: ignore[attr-defined]
is_base: Callable[[torch.Tensor], bool] = torch._is_functional_tensor_base
# torch's type stubs lack the attribute.
on_device: Callable[[torch.Tensor], bool] = operator.attrgetter("is_xla")


def is_started() -> bool:
    return _xla._xla_runtime_is_initialized()


def start() -> None:
    """Start the client with a call that raises if that fails. Most others abort the process."""
    _xla._xla_get_all_runtime_devices()


def device() -> torch.device:
    return torch.device(_xla._xla_get_default_device())


def keep_scalars_out_of_graphs() -> None:
    """By default a Python scalar equal to 0, 1 or another scalar changes the graph, and so recompiles."""
    _xla._set_xla_handle_special_scalars(False)
    _xla._set_xla_enable_device_data_cache(False)


@contextlib.contextmanager
def fixed_scalars() -> Iterator[None]:
    """For code whose Python scalars never change. Each 0 and 1 would be uploaded as an input of its own."""
    _xla._set_xla_handle_special_scalars(True)
    try:
        yield
    finally:
        keep_scalars_out_of_graphs()


def follow_matmul_precision() -> None:
    """By default XLA multiplies float32 in bfloat16 (TPU) or TF32 (GPU). torch does so only if asked."""
    with warnings.catch_warnings(action="ignore"):  # Of a newer API, which has no word for XLA's devices.
        precision = torch.get_float32_matmul_precision()
    _xla._xla_set_mat_mul_precision("default" if precision == "medium" else precision)


def matmul_precision() -> str:
    return _xla._xla_get_mat_mul_precision()


def product_at_default_precision(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiply matrices, or batches of them, whatever `matmul_precision` says."""
    batch = list(range(left.dim() - 2))
    return bare(_xla._xla_dot_general(left, right, (([left.dim() - 1], [left.dim() - 2]), (batch, batch))))


def upload(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copy CPU tensors to the device now. Each gets a buffer of its own, and no graph runs."""
    if any(tensor.is_meta for tensor in tensors):
        return [_placeholder(tensor) if tensor.is_meta else upload([tensor])[0] for tensor in tensors]
    plain = [tensor.detach().contiguous() for tensor in tensors]
    devices = [_xla._xla_get_default_device()] * len(plain)
    return count_as_untraced(_xla._xla_tensors_from_aten(plain, devices)) if plain else []


def _placeholder(like: torch.Tensor) -> torch.Tensor:
    """An input with no buffer, for a graph that is compiled and never run."""
    return xla_builder.create_placeholder_tensor(like.shape, like.dtype)


def count_as_untraced(made: list[torch.Tensor]) -> list[torch.Tensor]:
    """Keep new tensors that came with their buffers out of the count of `traced_tensors`."""
    global _untraced_tensors
    _untraced_tensors += len(made)
    return made


def traced_tensors() -> int:
    """A count that moves whenever an op is traced, since each makes a tensor."""
    return counter("CreateXlaTensor") - _untraced_tensors


def in_transfers(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """A transfer holds a second copy of all its tensors until it ends, so large models take several."""
    ends = itertools.accumulate(tensor.numel() * tensor.element_size() for tensor in tensors)
    for _, group in itertools.groupby(tensors, lambda _: next(ends) // _TRANSFER_BYTES):
        yield list(group)


def download(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Read many tensors in few transfers. Those already on the CPU are passed through, detached."""
    # A joint transfer would lose their imaginary parts.
    tensors = [tensor.cpu() if tensor.dtype == torch.complex128 else tensor for tensor in tensors]
    remote = [tensor for tensor in tensors if on_device(tensor)]
    if remote:
        wait_for_device()
    if any(pending(remote)):
        launch_pending()
    fetched = itertools.chain.from_iterable(map(_xla._xla_get_cpu_tensors, in_transfers(remote)))
    return [(next(fetched) if on_device(tensor) else tensor).detach() for tensor in tensors]


def pending(tensors: Sequence[torch.Tensor]) -> list[bool]:
    """For each tensor, whether its value is traced but not launched."""
    return _xla._check_tensor_need_materialization(list(tensors))


def launch_pending() -> None:
    """Launch all that is traced, without the new random seed that `torch_xla.sync` draws."""
    _xla._xla_sync_live_tensors(_xla._xla_get_default_device(), [], False)


def discard_pending() -> None:
    """Forget all that is traced. A tensor that was pending has no value until it is assigned one."""
    _xla._clear_pending_irs(_xla._xla_get_default_device())


def discard_what_is_launched_otherwise() -> None:
    """`discard_pending`, when a cached graph is about to give the pending tensors their values."""
    _discard(_xla._xla_get_default_device())


def read_uploads(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Read tensors that came straight from the host. That needs no graph, and so no wait."""
    return _read(tensors) if tensors else []


def bare_results() -> contextlib.AbstractContextManager[Any]:
    """Within it, torch_xla gives values with no tensor around them. `live_tensors` passes those by."""
    return torch._C._ExcludeDispatchKeyGuard(_FUNCTIONALIZE)  # type: ignore[return-value]


def wait_for_device() -> None:
    _xla._xla_wait_device_ops([])


def in_compiled_step() -> bool:
    """Whether the caller runs under `torch_xla.compile`."""
    return bool(_xla._get_current_graph_name())


@contextlib.contextmanager
def _restoring_step_state() -> Iterator[None]:
    """torch_xla restores these after its sync, and so not if that fails or is interrupted."""
    name, is_eager = _xla._get_current_graph_name(), _xla._get_use_eager_mode()
    try:
        yield
    finally:
        _xla._set_current_graph_name(name)
        _xla._set_use_eager_mode(is_eager)


def wrapped_compile(original: Callable[..., Any], around: Callable[[], Any]) -> Callable[..., Any]:
    """Trace within `around()`, and by a name: `in_compiled_step` goes by that, and it may be empty."""

    @contextlib.contextmanager
    def region(inner: Any) -> Iterator[None]:
        # As a decorator, it is entered many times.
        with _restoring_step_state(), inner._recreate_cm(), around():
            yield

    def compile(f=None, full_graph=False, name=None, max_different_graphs=None):  # type: ignore[no-untyped-def]
        made = original(f, full_graph, name or (None if f else "step"), max_different_graphs)
        return region(made) if f is None else _restoring_step_state()(around()(made))

    compile.__doc__ = original.__doc__
    return compile


def value_of(tensor: torch.Tensor) -> torch.Tensor:
    """The value behind a tensor. Most in-place ops give the tensor a different one."""
    torch._functionalize_sync(tensor)  # type: ignore[attr-defined]
    return torch._from_functional_tensor(tensor)


def bare(tensor: torch.Tensor) -> torch.Tensor:
    """A result of one of torch_xla's bindings, in the form that kernels at the key `XLA` work on."""
    return value_of(tensor) if torch._is_functional_tensor(tensor) else tensor


def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Give `tensor` and its aliases a result of `value_of`, as an in-place op would, but with no graph."""
    torch._functionalize_replace(tensor, value)
    torch._functionalize_commit_update(tensor)
    torch._functionalize_sync(tensor)  # type: ignore[attr-defined]


def overwrite(tensor: torch.Tensor, result: torch.Tensor) -> None:
    """`tensor.copy_(result)`, for a `result` that nothing else uses.

    It needs no graph if `result` was uploaded. And outputs are ordered by when they were made, which for
    `copy_` is when `tensor` was: state made during the first step would make the second a new graph.
    """
    if not on_device(tensor):
        tensor.detach().copy_(result)
        return
    value = value_of(result if on_device(result) else upload([result])[0])
    torch._propagate_xla_data(value_of(tensor), value)  # type: ignore[attr-defined]
    assign(tensor, value)
    torch.autograd.graph.increment_version(tensor)


def buffer_handles(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Numbers that are equal just where tensors share a device buffer."""
    return _xla._get_tensors_handle(list(tensors))


def behind_barrier(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Detached copies, none of which exists before all do, and which XLA cannot see to be copies."""
    copies = [tensor.detach().clone() for tensor in tensors]
    if copies:
        _xla._xla_optimization_barrier_(copies)
    return copies


def seed() -> int:
    return _xla._xla_get_rng_seed("")


def set_seed(value: int) -> None:
    _xla._xla_set_rng_seed(value % 2**64, "")


def seed_tensor() -> torch.Tensor:
    """The input from which the graph being traced draws its random numbers."""
    return count_as_untraced([_xla._get_base_seed_as_tensor(str(device()))])[0]


def graph_inputs(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The device buffers that `outputs` are computed from, in the order of the graph's parameters."""
    return _xla._get_tensors_xla_device_data_node(outputs, [])[1]


def graph_hash(outputs: list[torch.Tensor]) -> bytes:
    return _xla._get_graph_hash(outputs)


def graph_text(outputs: list[torch.Tensor]) -> str:
    return _xla._get_xla_tensors_hlo(outputs)


def counter(name: str) -> int:
    return _xla._xla_counter_value(name) or 0


def compiles() -> int:
    return counter("UncachedCompile")


def _timer(name: str) -> tuple[int, float]:
    count, nanoseconds, _ = _xla._xla_metric_data(name) or (0, 0.0, ())
    return count, nanoseconds / 1e9


def compile_seconds() -> float:
    return _timer("CompileTime")[1]


def is_compiling() -> bool:
    """A cache miss is counted when its compile starts, and the compile is timed when it ends."""
    return compiles() > _timer("CompileTime")[0]


def fallback_counts() -> dict[str, int]:
    """How often each op that XLA cannot lower has run on the CPU instead."""
    return {name: counter(name) for name in _xla._xla_counter_names() if name.startswith("aten::")}


def count_fallback(name: str) -> None:
    _xla._xla_increment_counter(name, 1)


def creation_order(tensor: torch.Tensor) -> int:
    return _xla._xla_get_tensor_id(tensor)
