"""Run a Python function on a CPU graph's own buffers, as one node of that graph."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla

from ddpx.runtime import ffi

Spec = tuple[Sequence[int], torch.dtype]
HostFunction = Callable[[list[torch.Tensor], list[torch.Tensor]], None]

_TYPED_FFI = 4
_handlers: dict[str, Any] = {}


def _viewer(specs: Sequence[Spec]) -> Callable[[ffi.Buffers], list[torch.Tensor]]:
    layouts = [(ctypes.c_char * (math.prod(shape) * dtype.itemsize), shape, dtype) for shape, dtype in specs]

    def view(buffers: ffi.Buffers) -> list[torch.Tensor]:
        items = buffers.items
        return [
            torch.frombuffer(memory.from_address(items[i].contents.data), dtype=dtype).view(shape)
            if 0 not in shape
            else torch.empty(shape, dtype=dtype)
            for i, (memory, shape, dtype) in enumerate(layouts)
        ]

    return view


def _register(target: str, function: HostFunction, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> None:
    view_inputs, view_outputs = _viewer(inputs), _viewer(outputs)

    def handle(pointer: Any) -> int | None:
        frame = pointer.contents
        try:
            if not ffi.answer_metadata_query(frame):
                function(view_inputs(frame.arguments), view_outputs(frame.results))
        except BaseException as error:  # ctypes would print it and let XLA carry on with garbage.
            return ffi.create_error(f"{type(error).__name__}: {error}")
        return None

    _handlers[target] = ffi.Handler(handle)
    ffi.register(target, _handlers[target])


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
