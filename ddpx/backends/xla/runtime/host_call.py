"""Run a Python function on a CPU graph's own buffers, as one node of that graph.

The function needs the GIL. `gil.py` sees to it that no thread holds that while it waits for the graph.
"""

import atexit
import ctypes
import functools
import gc
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla

from ddpx.backends.xla.runtime import ffi
from ddpx.errors import DDPXError
from ddpx.host import heap

Spec = tuple[Sequence[int], torch.dtype]
HostFunction = Callable[[list[torch.Tensor], list[torch.Tensor]], None]

_TYPED_FFI = 4
_USES_TO_KEEP_A_VIEW = 16
# By XLA's PrimitiveType.
_DTYPES = {
    1: torch.bool,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.uint8,
    7: torch.uint16,
    8: torch.uint32,
    9: torch.uint64,
    10: torch.float16,
    11: torch.float32,
    12: torch.float64,
    15: torch.complex64,
    16: torch.bfloat16,
    18: torch.complex128,
}
_handlers: dict[str, Any] = {}
_thread = threading.local()
# An item for each call that is running.
_running: list[None] = []
# While a collection is kept from freeing: the collector's flags, and the length of `gc.garbage`, before it.
_sparing: list[tuple[int, int]] = []


@functools.lru_cache(maxsize=2**13)
def _uses(address: int, type_number: int, shape: tuple[int, ...]) -> list[Any]:
    """How often a buffer has been met, and its view once that is kept."""
    return [0, None]


def _view(address: int, type_number: int, shape: tuple[int, ...]) -> torch.Tensor:
    """A step finds most buffers where the one before did, and making a view costs more than a small kernel.

    The views of those that move are not kept. They would lie all over the heap, and move the buffers again.
    """
    if (view := (uses := _uses(address, type_number, shape))[1]) is None:
        view = _new_view(address, type_number, shape)
        uses[:] = uses[0] + 1, view if uses[0] >= _USES_TO_KEEP_A_VIEW else None
    return view


def _new_view(address: int, type_number: int, shape: tuple[int, ...]) -> torch.Tensor:
    dtype = _DTYPES[type_number]
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def _input(buffer: ffi.Buffer, spec: Spec) -> torch.Tensor:
    # Some of torch_xla's lowerings compute in another type than the one that their tensor reports.
    tensor = _view(buffer.data, buffer.dtype, tuple(spec[0]))
    return tensor if tensor.dtype == spec[1] else tensor.to(spec[1])


def _output(buffer: ffi.Buffer, spec: Spec) -> torch.Tensor:
    tensor = _view(buffer.data, buffer.dtype, tuple(spec[0]))
    if tensor.dtype != spec[1]:
        raise DDPXError(f"XLA stores {spec[1]} as {tensor.dtype}. Unset XLA_USE_BF16 and XLA_DOWNCAST_BF16.")
    return tensor


def _prepare_thread() -> None:
    """Set up one of XLA's threads, at its first call."""
    # Never released: ctypes would otherwise build and destroy a Python thread state at every call.
    ctypes.pythonapi.PyGILState_Ensure()
    # A thread's OpenMP and MKL limits are its own, and torch applies them only when first asked.
    torch.get_num_threads()
    _thread.prepared = True


def _spare_garbage(phase: str, _: Any) -> None:
    """Freeing a tensor waits for the graph that it was donated to, so that graph's threads must free none.

    What their collections find is left for a later one.
    """
    if phase == "start" and _running and threading.get_ident() != threading.main_thread().ident:
        _sparing.append((gc.get_debug(), len(gc.garbage)))
        gc.set_debug(gc.get_debug() | gc.DEBUG_SAVEALL)
    elif _sparing:
        flags, length = _sparing.pop()
        gc.set_debug(flags)
        del gc.garbage[length:]


def _register(target: str, function: HostFunction, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> None:
    def handle(address: int) -> int | None:
        _running.append(None)
        try:
            frame = ffi.CallFrame.from_address(address)
            if ffi.answer_metadata_query(frame):
                return None
            if not hasattr(_thread, "prepared"):
                _prepare_thread()
            heap.release_holes()
            given = list(map(_input, frame.arguments.contents(), inputs))
            function(given, list(map(_output, frame.results.contents(), outputs)))
        except BaseException as error:  # ctypes would print it and let XLA carry on with garbage.
            return ffi.create_error(f"{type(error).__name__}: {error}")
        finally:
            _running.pop()
        return None

    if not _handlers:
        gc.callbacks.append(_spare_garbage)
    handler = ffi.Handler(handle)
    ffi.register(target, handler)
    _handlers[target] = handler


@atexit.register
def _finish_running_graphs() -> None:
    """Their functions may need what other exit hooks take down."""
    if _handlers:
        torch_xla._XLAC._xla_wait_device_ops([])


def host_call(
    name: str,
    function: HostFunction,
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[Spec],
    *,
    side_effect: bool = False,
) -> list[torch.Tensor]:
    """Trace `function(inputs, outputs)`, which fills `outputs` on an XLA thread when the graph runs.

    `name` must determine what `function` does: the first function given for a name and shapes is kept.
    The tensors that it gets are contiguous, and valid only until it returns. It must not write to `inputs`,
    nor change any tensor's shape or strides.
    """
    given = [(tuple(tensor.shape), tensor.dtype) for tensor in inputs]
    made = [(tuple(shape), dtype) for shape, dtype in outputs]
    # A custom call's hash covers its target and inputs, but not its outputs.
    target = f"ddpx.{name} {given} -> {made}".replace("torch.", "")
    if target not in _handlers:
        _register(target, function, given, made)
    shapes, dtypes = [list(shape) for shape, _ in made], [dtype for _, dtype in made]
    return torch_xla._XLAC._xla_custom_call(
        list(inputs), target, shapes, dtypes, side_effect, "", _TYPED_FFI, {}
    )


def _pass_on(inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
    for output, given in zip(outputs, inputs, strict=False):
        output.copy_(given)


def after(anchors: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies of `tensors` that wait for `anchors`. XLA:CPU drops its own barriers before it schedules."""
    given = [each.detach() for each in (*tensors, *anchors)]
    return host_call("after", _pass_on, given, [(each.shape, each.dtype) for each in tensors])
