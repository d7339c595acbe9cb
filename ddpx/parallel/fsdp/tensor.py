"""A sharded tensor has the whole's shape but holds only this rank's shard. Any use of it gathers it.

The shard is what storage is to a plain tensor: views and ties share it, and assigning `data` replaces it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ddpx import trace
from ddpx.errors import DDPXError
from ddpx.optim.mirror import links_of
from ddpx.parallel.fsdp import aliases, dcp, dispatch, writes
from ddpx.parallel.fsdp.holders import Holders
from ddpx.parallel.fsdp.probe import ViewPath, follow
from ddpx.parallel.fsdp.shard_spec import ShardSpec
from ddpx.parallel.fsdp.swapping import make_sharded, swap
from ddpx.wrapper_tensor import WrapperTensor


class BlockUnsharder(Protocol):
    """What a sharded parameter needs of its `Unsharder`."""

    def whole(self, parameter: "ShardedTensor", may_be_lowered: bool) -> Tensor: ...

    # The gathered tensors whose address the running block has taken. None outside a block.
    addressed: list[Tensor] | None

    def reshard(self) -> None: ...

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]: ...

    def finish_averaging(self) -> None: ...

    def saving_no_weights(self) -> contextlib.AbstractContextManager[None]: ...


class _InPlaceOf(torch.autograd.Function):
    """Returns `make()`, which autograd takes for the identity of `tensor`."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, make: Callable[[], Tensor]) -> Tensor:
        return make()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class ShardedTensor(WrapperTensor):
    spec: ShardSpec
    # The "value" and the "grad", on this rank.
    shards: dict[str, Any]
    # For a view: the tensor that it was taken from, a meta tensor like that one, and the views between.
    source: "ShardedTensor | None" = None
    whole_outline: Tensor | None = None
    path: ViewPath = ()
    # As for a plain tensor, autograd does not count what is written through `data`.
    shares_version = True
    # For a gradient: the `shards` of its parameter.
    gradient_in: dict[str, Any] | None = None
    unsharder: BlockUnsharder | None = None
    label = "a tensor"
    writes = 0

    def __new__(cls, data: Tensor, requires_grad: bool = True, **attributes: Any) -> Any:
        """Libraries rebuild a parameter as `type(old)(data, **vars(old))`."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def of(cls, shard: Tensor, shape: Any, spec: ShardSpec) -> "ShardedTensor":
        writes.data_field.keep()
        # A plan's shards are on "meta" until they are uploaded.
        made = cls.shaped(shape, shard.dtype, torch.device("cpu") if shard.is_meta else shard.device)
        made.spec, made.shards = spec, {"value": shard, "grad": None}
        return made

    @property
    def base(self) -> "ShardedTensor":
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

    def local_shard(self, name: str = "value") -> Any:
        trace.uses(self.base)
        if self.is_parameter:
            trace.state(self.shards, name)
        else:  # It may be as new as the step, so a recording takes the shard itself, not its source.
            trace.uses(self.shards[name])
            trace.guard("a sharded tensor's `data`", functools.partial(getattr, self.spec, "assignments"))
        if name == "value":
            aliases.before_use(self.shards[name], self.base.label)
        return self.shards[name]

    def hold(self, shard: Tensor, shape: Any = None) -> Tensor:
        """Switch to a shard of another device, dtype or shape. Returns the old tensor, for `swap`."""
        before = ShardedTensor.of(shard, self.shape if shape is None else shape, self.spec)
        self.shards["value"], self.whole_outline, self.path = shard, None, ()
        swap(self, before)
        return before

    def follow_move(self, moved: "ShardedTensor") -> None:
        """As a view of the shard that `moved` had, take the one that it has now."""
        if self.device != moved.device and self.grad_fn is None:
            swap(self, moved._view(self.path, self))
        self.shards["value"] = moved.shards["value"]

    # Gathering. For a view, the whole is the tensor that it was taken from

    def _gather(self, shard: Tensor) -> Tensor:
        return self.spec.gather([shard], [self.whole_shape], self.base.label)[0]

    def on_host(self) -> Tensor:
        """This tensor's values, detached. It compiles nothing."""
        return follow(self.path, self._gather(self.spec.backend.read([self.local_shard()])[0]))

    def gathered(self) -> Tensor:
        """A newly gathered whole, detached, on the shard's device."""
        backend, shard = self.spec.backend, self.local_shard()
        if backend.holds(shard) and backend.prefers_host:
            return backend.upload([self._gather(backend.read([shard])[0])])[0]
        return self._gather(shard)

    def whole(self, may_be_lowered: bool = False) -> Tensor:
        """Reuses what the running block has gathered. With `may_be_lowered`, it may have autocast's dtype."""
        base = self.base
        if base.unsharder is None or base.shards["value"] is not self.local_shard():
            return self.gathered()
        return base.unsharder.whole(base, may_be_lowered and self._keeps_dtype())

    def _keeps_dtype(self) -> bool:
        outline = self.whole_outline
        return outline is None or all(
            follow(self.path[: length + 1], outline).dtype == outline.dtype
            for length in range(len(self.path))
        )

    def within(self, whole: Tensor) -> Tensor:
        """This tensor's values as a view of the gathered `whole`. Their gradient goes to this tensor."""
        values = follow(self.path, whole)
        if self.requires_grad and torch.is_grad_enabled():
            return _InPlaceOf.apply(self, lambda: values.view_as(values))
        return values

    def keep(self, whole: Tensor) -> None:
        """Write this rank's shard of a new whole."""
        backend = self.spec.backend
        self.write(self.spec.own_shard(backend.read([whole])[0] if backend.prefers_host else whole))

    def write(self, shard: Tensor) -> None:
        own, backend = self.local_shard(), self.spec.backend
        with self.writing():
            if backend.holds(own):
                backend.write(own, shard.to(own.dtype))
            else:
                own.detach().copy_(shard)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Around every write to the shard."""
        writes.announce(self.shards["value"])
        yield
        if self.shares_version or self.is_parameter:
            torch.autograd.graph.increment_version(self.base)
        self._note_new_values()

    def _note_new_values(self) -> None:
        self.base.writes += 1
        if (unsharder := self.base.unsharder) is not None:
            unsharder.reshard()

    # Views

    def outline(self) -> Tensor:
        """A meta tensor with this one's layout."""
        return follow(self.path, self._outline_of_whole()).detach()

    def _outline_of_whole(self) -> Tensor:
        if self.whole_outline is not None:
            return self.whole_outline
        with torch.inference_mode(False):
            return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def _view(self, path: ViewPath, like: Tensor) -> "ShardedTensor":
        """A sharded view. `path` starts at the whole, and not at this tensor."""
        with torch._C.DisableTorchFunction():
            layout: Any = {"strides": like.stride(), "storage_offset": like.storage_offset()}
            view = Tensor._make_wrapper_subclass(
                ShardedTensor, like.shape, dtype=like.dtype, device=self.device, **layout
            )
        view.spec, view.shards, view.source = (
            self.spec,
            {"value": self.local_shard(), "grad": None},
            self.base,
        )
        view.path, view.shares_version = path, self.shares_version or self.is_parameter
        view.whole_outline = self._outline_of_whole() if path else None
        return view

    def view_by(self, path: ViewPath, like: Tensor) -> "ShardedTensor":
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

    def view_of_whole(self, view: Tensor, like: Tensor) -> "ShardedTensor":
        """The sharded equivalent of `view`, which lies in this tensor's whole as `like` says."""

        def step(tensor: Tensor) -> Tensor:
            return tensor.as_strided(
                like.shape, like.stride(), tensor.storage_offset() + like.storage_offset()
            )

        made = self._view((step,), like)
        return _InPlaceOf.apply(view, lambda: made) if view.requires_grad else made

    def detach(self) -> "ShardedTensor":
        return self._view(self.path, self)

    def array(self, make: Callable[[Tensor], Any]) -> Any:
        """For `numpy()`. What is written to the array arrives, until the tensor itself changes."""
        whole = self.gathered()
        array = make(self.within(whole))
        aliases.follow_array(array, self.local_shard(), functools.partial(self.spec.own_shard, whole))
        return array

    # Assignments

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        view = self.detach()
        view.shares_version = False
        return view

    @data.setter
    def data(self, value: Tensor) -> None:
        old = self.shards["value"]
        if (tied := aliases.mirrored_by(value)) is not None:
            value = tied
        holders = [] if isinstance(value, WrapperTensor) else Holders().of(value)
        if not isinstance(value, ShardedTensor):
            backend = self.spec.backend
            is_read = backend.holds(value) and backend.prefers_host
            shard = self.spec.own_shard(backend.read([value])[0] if is_read else value)
            shard = backend.upload([shard])[0] if is_read else shard
        elif value.is_entire and value.spec.shard_group.ranks == self.spec.shard_group.ranks:
            shard = value.local_shard()
        elif value.shards["value"] is old:
            shard = self.spec.own_shard(value.detach().clone())
            aliases.retire(old)
        else:
            raise DDPXError(
                f"{self.base.label} is sharded, and cannot share the memory of a view of {value.base.label}. "
                "Assign the view's clone()."
            )
        if shard is not old or not self.is_entire:
            aliases.before_dropping(old)
            self._replace_shard(shard, value.shape)
        if holders:
            aliases.follow_tensors(holders, links_of(value), value, self)

    def _replace_shard(self, shard: Tensor, shape: Any) -> None:
        old = self.shards["value"]
        if self.gradient_in is not None and self.gradient_in["grad"] is old:
            trace.state(self.gradient_in, "grad")
            self.gradient_in["grad"] = shard
        elif self.is_parameter:
            trace.state(self.shards, "value")
        else:
            self.spec.assignments += 1
        if self.is_entire and (shape, shard.dtype, shard.device) == (self.shape, old.dtype, old.device):
            self.shards["value"] = shard
        else:
            trace.prevent_replay(
                "changes a sharded tensor's shape, dtype or device. Do that outside the step"
            )
            self.hold(shard, shape)
        self._note_new_values()

    def set_(self, source: Any = None, *layout: Any, **options: Any) -> Tensor:  # type: ignore[override]
        if not isinstance(source, Tensor) or layout or options:
            raise DDPXError(f"{self.base.label} is sharded, so its set_() takes a tensor and nothing else.")
        self.data = source
        return self

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        if self.unsharder is not None:
            self.unsharder.finish_averaging()
        shard = self.local_shard("grad")
        if shard is None or isinstance(shard, WrapperTensor):
            return whole_gradient(self) if shard is None else shard
        gradient = ShardedTensor.of(shard, self.shape, self.spec)
        gradient.label, gradient.gradient_in = f"the gradient of {self.label}", self.shards
        return gradient

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if self.unsharder is not None:
            self.unsharder.finish_averaging()
        trace.state(self.shards, "grad")
        if isinstance(value, ShardedTensor):
            value = value.local_shard() if value.is_entire else self.spec.own_shard(value.clone())
        elif value is not None and not isinstance(value, WrapperTensor):
            value = self.spec.own_shard(value)
        self.shards["grad"] = value
        whole_gradient(self, clear=True)

    # Copies

    def __copy__(self) -> Tensor:
        """The copy shares the shard, as a plain tensor's shares the storage."""
        return self.data.requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_entire:
            return self.clone()
        made = ShardedTensor.of(self.local_shard().clone(), self.shape, self.spec).requires_grad_(
            self.requires_grad
        )
        vars(made).update({name: vars(self)[name] for name in ("_is_param", "label") if name in vars(self)})
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        whole = self.on_host()
        return (nn.Parameter(whole, self.requires_grad) if self.is_parameter else whole).__reduce_ex__(
            protocol
        )

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"ShardedTensor(size={tuple(self.shape)}, dtype={self.dtype}, over {self.spec.size} ranks)"

    __create_write_items__ = dcp.write_items
    __create_chunk_list__ = dcp.chunks
    __get_tensor_shard__ = dcp.unpadded

    # Everything else

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # How autograd hands back a tensor that it saved.
            return args[0].detach()
        return super().__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch.call(ShardedTensor, func, args, kwargs or {})

    def gradient_edge(self) -> Any:
        """What `torch.autograd.grad` takes in this tensor's place."""
        with torch.enable_grad():
            output = _InPlaceOf.apply(self, lambda: torch.empty((), device="cpu"))
        return torch.autograd.graph.GradientEdge(*output.grad_fn.next_functions[0])


def _assign_to_plain(tensor: Tensor, value: Tensor) -> bool:
    if isinstance(value, ShardedTensor):
        trace.prevent_replay("assigns a sharded tensor to a plain one's data. Do that outside the step")
        make_sharded(tensor, value.data)
    return isinstance(value, ShardedTensor)


writes.assigners.append(_assign_to_plain)


def whole_gradient(parameter: Tensor, clear: bool = False) -> Tensor | None:
    """This rank's unsharded gradient, which exists from its arrival until it is averaged."""
    with torch._C.DisableTorchFunction():
        gradient = Tensor.grad.__get__(parameter)  # type: ignore[union-attr]
        if clear:
            Tensor.grad.__set__(parameter, None)  # type: ignore[union-attr]
    return gradient
