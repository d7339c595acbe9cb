"""A tensor that looks whole, of which each rank holds a part. Using it gathers it, so no use sees a part.

The part is what storage is to a plain tensor: views and ties share it, and assigning `data` replaces it.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ddpx import trace
from ddpx.collectives import in_checkpoints, mirrors, sharded_calls
from ddpx.collectives.probe import Path, follow
from ddpx.collectives.shards import Shards
from ddpx.errors import DDPXError
from ddpx.patches import Changes, Span, patch
from ddpx.wrapper_tensor import AroundField, WrapperTensor


class Reader(Protocol):
    """Gathers a model's parameters a block at a time."""

    def whole(self, parameter: "Sharded", may_be_lowered: bool) -> Tensor: ...

    # The wholes whose address the block at work has taken. None outside a block.
    addressed: list[Tensor] | None

    def forget(self) -> None: ...

    def finish_averaging(self) -> None: ...

    def saving_no_weights(self) -> contextlib.AbstractContextManager[None]: ...


class _InPlaceOf(torch.autograd.Function):
    """Gives `make()`, whose gradient goes to `tensor`."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, make: Callable[[], Tensor]) -> Tensor:
        return make()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Sharded(WrapperTensor):
    shards: Shards
    # The "value" and the "grad", on this rank.
    parts: dict[str, Any]
    # For a view: the tensor that it was taken from, that tensor's whole on "meta", and the way from there.
    source: "Sharded | None" = None
    whole_outline: Tensor | None = None
    path: Path = ()
    # As for a plain tensor, autograd does not count what is written through `data`.
    shares_version = True
    # For a gradient: the `parts` of its parameter.
    gradient_in: dict[str, Any] | None = None
    reader: Reader | None = None
    label = "a tensor"
    writes = 0

    def __new__(cls, data: Tensor, requires_grad: bool = True, **attributes: Any) -> Any:
        """Libraries rebuild a parameter as `type(old)(data, **vars(old))`."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def of(cls, part: Tensor, shape: Any, shards: Shards) -> "Sharded":
        _assigning_data.keep()
        # A plan's parts are on "meta" until they are uploaded.
        made = cls.shaped(shape, part.dtype, torch.device("cpu") if part.is_meta else part.device)
        made.shards, made.parts = shards, {"value": part, "grad": None}
        return made

    @property
    def base(self) -> "Sharded":
        return self if self.source is None or self.is_parameter else self.source

    @property
    def is_parameter(self) -> bool:
        return "_is_param" in vars(self)

    @property
    def is_entire(self) -> bool:
        return not self.path

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(self.shape if self.whole_outline is None else self.whole_outline.shape)

    def part(self, name: str = "value") -> Any:
        trace.uses(self.base)
        if self.is_parameter:
            trace.state(self.parts, name)
        else:  # It may be as new as the step, so a recording takes the part itself and not its place.
            trace.uses(self.parts[name])
            trace.guard("a sharded tensor's `data`", functools.partial(getattr, self.shards, "assignments"))
        if name == "value":
            mirrors.before_use(self.parts[name], self.base.label)
        return self.parts[name]

    def hold(self, part: Tensor, shape: Any = None) -> Tensor:
        """Take a part of another device, dtype or shape. Return the self that was, for `become`."""
        before = Sharded.of(part, self.shape if shape is None else shape, self.shards)
        self.parts["value"], self.whole_outline, self.path = part, None, ()
        become(self, before)
        return before

    # The whole of which this is a view, or this tensor's own

    def _gather(self, part: Tensor) -> Tensor:
        return self.shards.gather([part], [self.whole_shape], self.base.label)[0]

    def on_host(self) -> Tensor:
        """This tensor's values, detached. It compiles nothing."""
        return follow(self.path, self._gather(self.shards.backend.read([self.part()])[0]))

    def gathered(self) -> Tensor:
        """A new whole, detached, on the device of the part."""
        backend, part = self.shards.backend, self.part()
        if backend.holds(part) and backend.prefers_host:
            return backend.upload([self._gather(backend.read([part])[0])])[0]
        return self._gather(part)

    def whole(self, may_be_lowered: bool = False) -> Tensor:
        """The whole that the block at work has, if it has one. With `may_be_lowered`, in autocast's dtype."""
        base = self.base
        if base.reader is None or base.parts["value"] is not self.part():
            return self.gathered()
        return base.reader.whole(base, may_be_lowered and self._keeps_dtype())

    def _keeps_dtype(self) -> bool:
        outline = self.whole_outline
        return outline is None or all(
            follow(self.path[: length + 1], outline).dtype == outline.dtype
            for length in range(len(self.path))
        )

    def within(self, whole: Tensor) -> Tensor:
        """This tensor as a view of `whole`, with its place in autograd's graph."""
        values = follow(self.path, whole)
        if self.requires_grad and torch.is_grad_enabled():
            return _InPlaceOf.apply(self, lambda: values.view_as(values))
        return values

    def keep(self, whole: Tensor) -> None:
        """Write this rank's part of a new whole."""
        backend = self.shards.backend
        self.write(self.shards.own_part(backend.read([whole])[0] if backend.prefers_host else whole))

    def write(self, part: Tensor) -> None:
        own, backend = self.part(), self.shards.backend
        backend.write(own, part.to(own.dtype)) if backend.holds(own) else own.detach().copy_(part)
        self.note_write()

    def note_write(self) -> None:
        if self.shares_version or self.is_parameter:
            torch.autograd.graph.increment_version(self.base)
        self._note_new_values()

    def _note_new_values(self) -> None:
        self.base.writes += 1
        if (reader := self.base.reader) is not None:
            reader.forget()

    # Views

    def outline(self) -> Tensor:
        """A meta tensor with this one's layout."""
        return follow(self.path, self._outline_of_whole()).detach()

    def _outline_of_whole(self) -> Tensor:
        if self.whole_outline is not None:
            return self.whole_outline
        with torch.inference_mode(False):
            return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def _view(self, path: Path, like: Tensor) -> "Sharded":
        """`path` starts at the whole."""
        with torch._C.DisableTorchFunction():
            layout: Any = {"strides": like.stride(), "storage_offset": like.storage_offset()}
            view = Tensor._make_wrapper_subclass(
                Sharded, like.shape, dtype=like.dtype, device=self.device, **layout
            )
        view.shards, view.parts, view.source = self.shards, {"value": self.part(), "grad": None}, self.base
        view.path, view.shares_version = path, self.shares_version or self.is_parameter
        view.whole_outline = self._outline_of_whole() if path else None
        return view

    def view_by(self, path: Path, like: Tensor) -> "Sharded":
        """The view to which `path` leads, laid out as `like`. It gathers nothing."""
        if not path:
            return self
        if self.requires_grad and torch.is_grad_enabled():
            # Autograd's own nodes for these views, which save no values.
            linked = follow(path, _InPlaceOf.apply(self, self._without_values))
            if linked.requires_grad:
                return _InPlaceOf.apply(linked, lambda: self._view((*self.path, *path), like))
        return self._view((*self.path, *path), like)

    def _without_values(self) -> Tensor:
        return follow(self.path, torch.empty_like(self._outline_of_whole(), device=self.device))

    def view_of_whole(self, view: Tensor, like: Tensor) -> "Sharded":
        """What stands for `view`, which lies in this tensor's whole as `like` says."""

        def step(tensor: Tensor) -> Tensor:
            return tensor.as_strided(
                like.shape, like.stride(), tensor.storage_offset() + like.storage_offset()
            )

        made = self._view((step,), like)
        return _InPlaceOf.apply(view, lambda: made) if view.requires_grad else made

    def detach(self) -> "Sharded":
        return self._view(self.path, self)

    def array(self, make: Callable[[Tensor], Any]) -> Any:
        """For `numpy()`. What is written to the array arrives, until the tensor itself changes."""
        whole = self.gathered()
        array = make(self.within(whole))
        mirrors.follow_array(array, self.part(), functools.partial(self.shards.own_part, whole))
        return array

    # Assignments

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        view = self.detach()
        view.shares_version = False
        return view

    @data.setter
    def data(self, value: Tensor) -> None:
        old = self.parts["value"]
        if not isinstance(value, Sharded):
            backend = self.shards.backend
            is_read = backend.holds(value) and backend.prefers_host
            part = self.shards.own_part(backend.read([value])[0] if is_read else value)
            part = backend.upload([part])[0] if is_read else part
            mirrors.refuse_later_writes(value, part)
        elif value.is_entire and value.shards.holders.ranks == self.shards.holders.ranks:
            part = value.part()
        elif value.parts["value"] is old:
            part = self.shards.own_part(value.detach().clone())
            mirrors.retire(old)
        else:
            raise DDPXError(
                f"{self.base.label} is sharded, and cannot share the memory of a view of {value.base.label}. "
                "Assign the view's clone()."
            )
        if part is not old or not self.is_entire:
            self._take(part, value.shape)

    def _take(self, part: Tensor, shape: Any) -> None:
        old = self.parts["value"]
        if self.gradient_in is not None and self.gradient_in["grad"] is old:
            trace.state(self.gradient_in, "grad")
            self.gradient_in["grad"] = part
        elif self.is_parameter:
            trace.state(self.parts, "value")
        else:
            self.shards.assignments += 1
        if self.is_entire and (shape, part.dtype, part.device) == (self.shape, old.dtype, old.device):
            self.parts["value"] = part
        else:
            trace.prevent_replay(
                "changes a sharded tensor's shape, dtype or device. Do that outside the step"
            )
            self.hold(part, shape)
        self._note_new_values()

    def set_(self, source: Any = None, *layout: Any, **options: Any) -> Tensor:  # type: ignore[override]
        if not isinstance(source, Tensor) or layout or options:
            raise DDPXError(f"{self.base.label} is sharded, so its set_() takes a tensor and nothing else.")
        self.data = source
        return self

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        if self.reader is not None:
            self.reader.finish_averaging()
        part = self.part("grad")
        if part is None or isinstance(part, WrapperTensor):
            return whole_gradient(self) if part is None else part
        gradient = Sharded.of(part, self.shape, self.shards)
        gradient.label, gradient.gradient_in = f"the gradient of {self.label}", self.parts
        return gradient

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if self.reader is not None:
            self.reader.finish_averaging()
        trace.state(self.parts, "grad")
        if isinstance(value, Sharded):
            value = value.part() if value.is_entire else self.shards.own_part(value.clone())
        elif value is not None and not isinstance(value, WrapperTensor):
            value = self.shards.own_part(value)
        self.parts["grad"] = value
        whole_gradient(self, clear=True)

    # Copies

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_entire:
            return self.clone()
        made = Sharded.of(self.part().clone(), self.shape, self.shards).requires_grad_(self.requires_grad)
        vars(made).update({name: vars(self)[name] for name in ("_is_param", "label") if name in vars(self)})
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        whole = self.on_host()
        return (nn.Parameter(whole, self.requires_grad) if self.is_parameter else whole).__reduce_ex__(
            protocol
        )

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"Sharded(size={tuple(self.shape)}, dtype={self.dtype}, over {self.shards.size} ranks)"

    __create_write_items__ = in_checkpoints.write_items
    __create_chunk_list__ = in_checkpoints.chunks
    __get_tensor_shard__ = in_checkpoints.unpadded

    # Everything else

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # How autograd hands back a tensor that it saved.
            return args[0].detach()
        return super().__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return sharded_calls.call(Sharded, func, args, kwargs or {})

    def gradient_edge(self) -> Any:
        """What `torch.autograd.grad` takes in this tensor's place."""
        with torch.enable_grad():
            output = _InPlaceOf.apply(self, lambda: torch.empty((), device="cpu"))
        return torch.autograd.graph.GradientEdge(*output.grad_fn.next_functions[0])


def turn_into(tensor: Tensor, sharded: Sharded) -> None:
    """In place, so that ties, optimizers and hooks still refer to it."""
    is_parameter = isinstance(tensor, nn.Parameter)
    attributes = vars(sharded) | ({"_is_param": True} if is_parameter else {})
    become(tensor, sharded)
    vars(tensor).update(attributes)


@patch(
    "`Tensor.data`, from the first sharded tensor",
    Span.PROCESS,
    "torch would give a plain tensor the memory of a sharded one, which has none. They can outlive a run",
)
def _assigning_data(changes: Changes) -> None:
    stock: Any = torch._C.TensorBase.data

    def assign(tensor: Tensor, value: Tensor) -> None:
        if isinstance(value, Sharded):
            trace.prevent_replay("assigns a sharded tensor to a plain one's data. Do that outside the step")
            turn_into(tensor, value.data)  # type: ignore[arg-type]
        else:
            stock.__set__(tensor, value)

    changes.set(Tensor, "data", AroundField(stock, assign))


def turn_plain(parameter: Sharded, whole: Tensor) -> None:
    """The reverse of `turn_into`."""
    become(parameter, nn.Parameter(whole, requires_grad=False))
    for name in {*vars(Sharded), *Sharded.__annotations__, "_is_param"} & vars(parameter).keys():
        del vars(parameter)[name]


def whole_gradient(parameter: Tensor, clear: bool = False) -> Tensor | None:
    """This rank's own, between its arrival in a backward pass and its averaging."""
    with torch._C.DisableTorchFunction():
        gradient = Tensor.grad.__get__(parameter)  # type: ignore[union-attr]
        if clear:
            Tensor.grad.__set__(parameter, None)  # type: ignore[union-attr]
    return gradient


def become(tensor: Tensor, other: Tensor) -> None:
    """Exchange what two tensors are. Each Python object stays where it is, with its attributes and hooks."""
    with torch._C.DisableTorchFunction():
        other.requires_grad = tensor.requires_grad
        torch._C._swap_tensor_impl(tensor, other)  # type: ignore[attr-defined]
        tensor.__class__, other.__class__ = type(other), type(tensor)
        for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if getattr(tensor, hooks):
                setattr(tensor, hooks, getattr(tensor, hooks))
