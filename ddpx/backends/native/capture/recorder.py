"""Records a step's operators below autograd, while they really run."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from ddpx import trace
from ddpx.backends.native.capture import operators
from ddpx.backends.native.capture.reads import Reads
from ddpx.backends.native.capture.tape import Layout, Node, Tape, Value, map_values, values_in
from ddpx.backends.native.capture.tensors import Tensors, storage_of, tensors_in
from ddpx.capture.guards import Unsupported
from ddpx.dispatch_modes import run_operator

aten = torch.ops.aten

_UPLOADS = (aten._to_copy.default, aten.copy_.default)
_PLAIN = {bool, int, float, complex, str, type(None)}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format}


def as_strided_from(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """`offset` counts from the tensor's own start, which may differ at each replay."""
    return tensor.as_strided(shape, strides, int(tensor.storage_offset()) + offset)


class Recorder(TorchDispatchMode):
    """It never changes what the step computes. What it cannot record ends the recording, through `trace`."""

    supports_higher_order_operators = True

    def __init__(
        self, step: trace.Trace, device: torch.device, owns: Callable[[Tensor], bool], line: Callable[[], str]
    ) -> None:
        super().__init__()
        self.tape, self._step, self._device, self._line = Tape(), step, device, line
        self.tensors = Tensors(self.tape)
        self.reads = Reads(self.tape, line)
        # The storages that operators have used. Whoever wants to know empties it first.
        self.used: set[int] = set()
        self.owns, self.lifted = owns, 0
        self._is_paused, self._dtype = False, torch.get_default_dtype()
        self._begun: list[Node] = []
        # Tensors that share an array's memory, each with its values when it was made.
        self.borrowed: dict[Value, tuple[Tensor, Tensor]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch would put a wrapper around each call, which the observer would have to pass over."""
        return False

    @property
    def can_replay(self) -> bool:
        return self._step.observer.can_replay

    @property
    def is_recording(self) -> bool:
        return not self._is_paused and trace.current() is self._step and self._step.observer.can_replay

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def _follows(self, tensor: Tensor) -> bool:
        """An operator on the device may have results on the host, as attention has its dropout's seed."""
        return self.owns(tensor) or self.tensors.has_value(tensor)

    def refuse(self, error: Exception) -> None:
        reason = str(error) if isinstance(error, Unsupported) else f"is beyond what ddpx records ({error!r})"
        self._step.observer.prevent_replay(reason)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_recording:
            result = run_operator(func, args, kwargs)
            is_lifted = func is aten.lift_fresh.default
            self.tensors.note_unrecorded(result, () if is_lifted else (*args, *kwargs.values()))
            return result
        if func.namespace == "profiler":
            return run_operator(func, args, kwargs)
        wrappers = [each for each in types if each.__torch_dispatch__ is not Tensor.__torch_dispatch__]
        if type(func) is not OpOverload or wrappers:
            name = f"a {wrappers[0].__name__}" if wrappers else func.__name__
            self.refuse(Unsupported(f"uses {name}, whose operators ddpx cannot record"))
            return run_operator(func, args, kwargs)
        facts = operators.describe(func)
        if facts.is_collective:
            return self.call_on_host(_with_keywords, func, args, kwargs)
        if facts.is_composite:
            with self.pushed():
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        with self._step.observer.unobserved(), torch._C.DisableTorchFunction():
            return self._run(func, facts, args, kwargs)

    @contextlib.contextmanager
    def pushed(self) -> Iterator[None]:
        """Unlike `with self`, it sets no flag by which a library could tell, and may be ended early."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            self.leave()

    def leave(self) -> None:
        depth = torch._C._len_torch_dispatch_stack()
        if depth and torch._C._get_dispatch_stack_at(depth - 1) is self:
            torch._C._pop_torch_dispatch_stack(None)

    def _run(self, func: OpOverload, facts: operators.Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        given = tensors_in((*args, *kwargs.values()))
        node = None
        try:
            if func is not aten.lift_fresh.default and any(map(self._follows, given)):
                node = self._node(func, facts, args, kwargs)
        except Exception as error:
            self.refuse(error)
            return run_operator(func, args, kwargs)
        state = self._generator_state() if facts.may_draw else None
        try:
            result = run_operator(func, args, kwargs)
        except Exception:
            self.refuse(Unsupported("goes on after an operator has raised. Check its arguments first"))
            raise
        try:
            made = tensors_in((result,))
            if func is aten.lift_fresh.default:
                self._lift(result)
            elif node is not None or any(map(self.owns, made)):
                node = node or self._node(func, facts, args, kwargs)
                node.draws = state is not None and not torch.equal(state, self._generator_state())
                self._add(node, facts, args, kwargs, given, result, made)
        except Exception as error:
            self.refuse(error)
        return result

    def _generator_state(self) -> Tensor:
        if self._device.type == "cuda":
            return torch.cuda.default_generators[self._device.index].get_state()
        return torch.default_generator.get_state()

    def _node(self, func: OpOverload, facts: operators.Operator, args: Any, kwargs: dict[str, Any]) -> Node:
        """Before the operator runs, since it may change its operands' layouts."""
        if not facts.is_known:
            raise Unsupported(
                f"calls {func.name()}, which a replay could not follow. Do that outside the step"
            )
        node = Node(func, (), has_grad_mode=torch.is_grad_enabled())
        node.args = tuple([self._operand(each, node) for each in args])
        node.kwargs = {name: self._operand(each, node) for name, each in kwargs.items()}
        if facts.writes:
            written = [node.args[i] if i < len(args) else node.kwargs.get(name) for i, name in facts.writes]
            node.writes = tuple([each.base for each in values_in(written)])
        return node

    def _operand(self, given: Any, node: Node) -> Any:
        if type(given) in _PLAIN:
            return given
        if type(given) in (list, tuple):
            return [each if type(each) is int else self._operand(each, node) for each in given]
        if not isinstance(given, Tensor):
            raise Unsupported(f"gives an operator a {type(given).__name__}. Do that outside the step")
        if self._follows(given):
            return self.tensors.value_of(given, may_be_input=self.owns(given))
        # The observer guards what the step finds on the host, so all that is there is constant.
        if node.target in _UPLOADS:
            return self.tape.constant(given.to(self._device))
        node.is_host_call |= given.dim() > 0
        return self.tape.constant(given.clone())

    def _lift(self, tensor: Tensor) -> None:
        """The tensor was made from Python's values, out of the dispatcher's sight."""
        self.lifted += 1
        if self.owns(tensor):
            node = Node(aten.clone.default, (constant := self.tape.constant(tensor.clone()),))
            node.results = self.tensors.add(tensor)
            self.tape.nodes.append(node)
            self.reads.follow(node)
            if not tensor.untyped_storage().resizable():
                self.borrowed[node.results] = tensor.detach(), self.tape.constants[constant]

    def _add(
        self,
        node: Node,
        facts: operators.Operator,
        args: Any,
        kwargs: dict[str, Any],
        given: list[Tensor],
        result: Any,
        made: list[Tensor],
    ) -> None:
        func: Any = node.target
        if func is aten.detach.default:
            return self.tensors.bind(result, node.args[0])
        storages = {storage_of(each): each for each in given}
        self.used.update(storages)
        if facts.changes_layout:
            return self._change_layout(node, args[0])
        if not made and result is not None:
            return self.reads.note_answer(node, result) if facts.may_read else None
        if facts.may_read and operators.needs_values(func, args, kwargs):
            raise Unsupported(
                f"calls {func._opname}, whose result's shape depends on values. "
                "Keep shapes fixed, with a mask and torch.where"
            )
        position = operators.OTHER_GRADIENT.get(func.overloadpacket)
        if position is not None and node.has_grad_mode and getattr(args[position], "requires_grad", False):
            raise Unsupported(f"differentiates {func._opname}, whose gradient reads from the device")
        if node.writes:
            self._follow_resizes(node, facts, args, kwargs)
        sources = [storages.get(storage_of(each)) for each in made]
        if made and not node.writes and all(each is not None for each in sources):
            return self._add_view(node, sources[0], result)  # type: ignore[arg-type]
        if made and not any(map(self.owns, made)):
            raise Unsupported("copies a tensor to the host. Do that in a hook outside the step")
        if torch.get_default_dtype() is not self._dtype and not any(map(torch.is_floating_point, given)):
            self._without_the_default_dtype(node, made)
        node.results = self._results(result, storages)
        # An operator that gives nothing is a check. It waits for the device, and a compiler would drop it.
        node.is_host_call |= not made and not node.writes
        if node.has_grad_mode and not all(each.is_floating_point() for each in given):
            node.line = self._line()
        self.tape.nodes.append(node)
        return self.reads.follow(node)

    def _without_the_default_dtype(self, node: Node, made: list[Tensor]) -> None:
        """Lightning changes it for the forward pass. It matters only where no operand is floating-point."""
        func: Any = node.target
        dtype, numbers = torch.get_default_dtype(), (*node.args, *node.kwargs.values())
        if not any(each.dtype == dtype for each in made) and float not in map(type, numbers):
            return
        if any(each.name == "dtype" and each.kwarg_only for each in func._schema.arguments):
            node.kwargs["dtype"] = made[0].dtype
        elif torch.Tag.pointwise in func.tags and func.overloadpacket is not aten.where and not node.writes:
            node.args = map_values(node.args, lambda each: self._cast(each, dtype))
        elif any(each.dtype == dtype for each in made):
            raise Unsupported(
                f"calls {func._opname} on integers under another default dtype. Cast them first"
            )

    def _cast(self, value: Value, dtype: torch.dtype) -> Value:
        assert value.layout is not None
        like = torch.empty_like(value.layout._replace(device=torch.device("meta")).empty(), dtype=dtype)
        node = Node(aten._to_copy.default, (value,), {"dtype": dtype})
        node.results = self.tape.value(Layout.of(like)._replace(device=value.layout.device))
        self.tape.nodes.append(node)
        self.reads.follow(node)
        return node.results

    def _results(self, result: Any, storages: dict[int, Tensor]) -> Any:
        if type(result) in (list, tuple):
            return [self._results(each, storages) for each in result]
        if not isinstance(result, Tensor):
            return None
        if storage_of(result) in storages:  # It worked in place.
            self.tensors.value_of(result, may_be_input=False)
            return None
        return None if self.tensors.is_recorded(result) else self.tensors.add(result)

    def _add_view(self, node: Node, source: Tensor, result: Any) -> None:
        value = self.tensors.value_of(source)
        if node.target is aten.as_strided.default:
            self._make_relative(node, value, result, result.storage_offset() - source.storage_offset())
        add = self.tensors.add
        node.results = add(result) if isinstance(result, Tensor) else list(map(add, result))
        self.tape.view(node, value)

    def _make_relative(self, node: Node, source: Value, result: Tensor, offset: int) -> None:
        if not self.tensors.is_inside(result, source.base):
            raise Unsupported("views memory beyond a tensor's own. Pass the whole tensor in")
        node.target = as_strided_from if offset else aten.as_strided.default
        node.args, node.kwargs = (source, [*result.shape], [*result.stride()], *[offset] * bool(offset)), {}

    def _change_layout(self, node: Node, tensor: Tensor) -> None:
        """The tensor becomes another value, so that no replay changes a layout in place."""
        func: Any = node.target
        before = node.args[0]
        if self.tensors.has_layout(tensor, before):
            return
        if not self.tensors.is_new(tensor) or func.overloadpacket is aten.set_:
            raise Unsupported(f"calls {func._opname}, which changes a tensor's layout. Make a new tensor")
        if func.overloadpacket in (aten.resize_, aten.resize_as_):
            self._allocate(tensor, before)
            return
        if func is aten.as_strided_.default:
            self._make_relative(
                node, before, tensor, int(tensor.storage_offset()) - self.tensors.offset_of(before)
            )
        else:
            node.target = operators.out_of_place(func)
        node.results, node.writes = self.tensors.add(tensor), ()
        self.tape.view(node, before)

    def _follow_resizes(
        self, node: Node, facts: operators.Operator, args: Any, kwargs: dict[str, Any]
    ) -> None:
        """An operator gives an empty `out` the shape of its result."""
        for _, name in facts.writes:
            out, before = kwargs.get(name), node.kwargs.get(name)
            if isinstance(out, Tensor) and before is not None and not self.tensors.has_layout(out, before):
                node.kwargs[name] = after = self._allocate(out, before)
                node.writes = tuple(after if each is before.base else each for each in node.writes)

    def _allocate(self, tensor: Tensor, before: Value) -> Value:
        assert before.layout is not None
        if before.layout.span or before.view is not None or not self.tensors.is_new(tensor):
            raise Unsupported("resizes a tensor. Make a new one")
        options = {"dtype": tensor.dtype, "device": tensor.device}
        node = Node(aten.empty_strided.default, ([*tensor.shape], [*tensor.stride()]), options)
        node.results = self.tensors.add(tensor)
        self.tape.nodes.append(node)
        self.reads.follow(node)
        return node.results

    # Host calls

    def call_on_host(self, function: Callable[..., Any], *args: Any, writes: Sequence[Tensor] = ()) -> Any:
        """See `trace.host_call`."""
        if not self.is_recording:
            return function(*args)
        node = Node(operator.call, (), is_host_call=True)
        try:
            with torch._C.DisableTorchFunction():
                node.args = (self.tape.constant(function), *map(self._host_operand, args))
                node.writes = tuple(self.tensors.value_of(each).base for each in writes)
                storages = {storage_of(each): each for each in tensors_in(args)}
        except Exception as error:
            self.refuse(error)
            return function(*args)
        self.used.update(storages)
        with self._step.observer.unobserved(), self.paused():
            result = function(*args)
        try:
            with torch._C.DisableTorchFunction():
                is_opaque = result is not None and not tensors_in((result,))
                node.results = (
                    self.tensors.add_object(result) if is_opaque else self._results(result, storages)
                )
            if callable(result):
                self._begun.append(node)
            self.tape.nodes.append(node)
            self.reads.follow(node)
        except Exception as error:
            self.refuse(error)
        return result

    def wait_for_begun_calls(self) -> None:
        """A collective that nobody waits for, as after a prefetch, would use memory that has been freed."""
        used = {each for node in self.tape.nodes if node.is_host_call for each in node.operands}
        for node in (each for each in self._begun if each.results not in used):
            operands = self.tape.constant(_wait), node.results, *node.operands
            self.tape.nodes.append(Node(operator.call, operands, is_host_call=True))

    def _host_operand(self, given: Any) -> Any:
        if type(given) in _PLAIN:
            return given
        if type(given) in (list, tuple):
            return type(given)(map(self._host_operand, given))
        if isinstance(given, Tensor) and self._follows(given):
            return self.tensors.value_of(given)
        return self.tensors.value_of_object(given) or self.tape.constant(given)


def _wait(wait: Callable[[], Any], *_: Any) -> None:
    wait()


def _with_keywords(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)
