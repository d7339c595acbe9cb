"""Guard the parts of torch that are not followed: the functions they call, kernels, and hooks on nodes."""

import contextlib
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._library import custom_ops
from torch.autograd.function import _HookMixin

from ddpx.capture import global_state
from ddpx.capture.guards import Guard, Source
from ddpx.capture.observer.memory import Memory
from ddpx.patches import Changes, Span, patch

_registrations = 0
# Each lives as long as the autograd node whose hooks it holds.
_node_hooks: "weakref.WeakValueDictionary[int, dict[int, Any]]" = weakref.WeakValueDictionary()


def guard_callees(frame: types.FrameType, memory: Memory) -> None:
    """If the frame is torch's, guard each function that its code can reach by name."""
    if not frame.f_globals.get("__name__", "").startswith("torch."):
        return
    if frame.f_globals is vars(custom_ops):  # Such an operator keeps its kernels itself.
        for operator in (each for each in frame.f_locals.values() if type(each) is custom_ops.CustomOpDef):
            memory.contents(operator._backend_fns)
            memory.contents(operator._disabled_kernel)
            memory.read_item(vars(operator), "_backward_fn")
    names, namespaces = frame.f_code.co_names, [frame.f_globals, memory.dictionary_of(torch.Tensor)]
    for namespace in namespaces:
        for name in names:
            value = namespace.get(name)
            is_module = type(value) is types.ModuleType
            if is_module and not any(each is vars(value) for each in namespaces):
                namespaces.append(vars(value))
            # `Tensor` inherits most of its methods, so a patch adds one.
            if is_module or callable(value) or (namespace is namespaces[1] and hasattr(torch.Tensor, name)):
                memory.read_item(namespace, name)


def _kernels() -> Any:
    return _registrations, len(torch.ops.loaded_libraries)


@contextlib.contextmanager
def ignoring_registrations() -> Iterator[None]:
    """Around a compiler, whose own kernels and virtual subclasses change nothing in the step."""
    global _registrations
    before = _registrations
    try:
        with global_state.ignoring_virtual_subclasses():
            yield
    finally:
        _registrations = before


def _hooks() -> Any:
    return tuple(number for hooks in _node_hooks.values() for number in hooks)


def guards() -> list[Guard]:
    """The guards on kernels and node hooks. Call it once the step's own autograd graph is gone."""
    sources = (
        Source("kernels", "the operators' kernels", _kernels),
        Source("node hooks", "the hooks on autograd's nodes", _hooks),
    )
    return [(source, source.get()) for source in sources]


@patch("Registering a kernel, or a hook on an autograd node", Span.RUN, "Either ends a step's replay")
def noting_registrations(changes: Changes) -> None:
    def counted(register: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            global _registrations
            _registrations += 1
            return register(*args, **kwargs)

        return wrapper

    for name in ("impl", "fallback", "reset"):
        changes.wrap(torch._C._DispatchModule, name, counted)
    register_hook = _HookMixin._register_hook

    def note_hook(*args: Any) -> Any:
        hooks, handle = register_hook(*args)
        _node_hooks[id(hooks)] = hooks
        return hooks, handle

    changes.set(_HookMixin, "_register_hook", staticmethod(note_hook))
