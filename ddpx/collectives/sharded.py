"""A tensor that looks whole, of which each rank holds a part. Using it gathers it, so no use sees a part."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ddpx import trace
from ddpx.collectives import in_checkpoints
from ddpx.collectives.shards import Shards
from ddpx.errors import DDPXError
from ddpx.hollow import Hollow


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NEED_NO_VALUES = _names("""
    size dim ndimension numel nelement element_size stride storage_offset is_contiguous is_floating_point
    is_complex is_signed is_conj is_neg is_inference get_device __len__ __hash__ __dir__ requires_grad_
    retain_grad register_hook register_post_accumulate_grad_hook
""")
_ADDRESSES = _names("data_ptr untyped_storage _typed_storage storage")
_CONVERSIONS = _names("to type_as float double half bfloat16 contiguous")
_VIEWS = _names("""
    __getitem__ T mT H mH t view view_as reshape flatten unflatten transpose permute movedim narrow select
    squeeze unsqueeze expand diagonal chunk split unbind
""")
_OPERATORS_IN_PLACE = _names("__setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ipow__")
_OVERWRITING = _names("copy_ fill_ zero_ normal_ uniform_ constant_ kaiming_uniform_")
# They act on each element, and leave the padding at 0. The last two do so only with another sharded tensor.
_ON_PARTS = _names("zero_ mul_ div_ lerp_ add_ sub_")


class Reader(Protocol):
    """Gathers a model's parameters a block at a time."""

    def whole(self, parameter: "Sharded", operator: str) -> Tensor: ...

    # The wholes whose address the block at work has taken. None outside a block.
    addressed: list[Tensor] | None

    def forget(self) -> None: ...

    def saving_no_weights(self) -> contextlib.AbstractContextManager[None]: ...


class _Linked(torch.autograd.Function):
    """The gradient of the whole goes to the parameter, where the layout picks it up."""

    @staticmethod
    def forward(context: Any, parameter: Tensor, whole: Tensor) -> Tensor:
        return whole

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Sharded(Hollow):
    shards: Shards
    # The "value" and the "grad", on this rank. A tensor's views share it.
    parts: dict[str, Any]
    # For a view: what it is a view of, and how it follows from that tensor's whole.
    source: "Sharded | None" = None
    derive: Callable[[Tensor], Tensor]
    reader: Reader | None = None
    label = "a tensor"

    @classmethod
    def of(cls, part: Tensor, shape: Any, shards: Shards) -> "Sharded":
        # A plan's parts are on "meta" until they are uploaded.
        made = cls.shaped(shape, part.dtype, torch.device("cpu") if part.is_meta else part.device)
        made.shards, made.parts = shards, {"value": part, "grad": None}
        return made

    @property
    def base(self) -> "Sharded":
        return self if self.source is None else self.source

    @property
    def is_entire(self) -> bool:
        return self.source is None or self.derive is _itself

    def part(self, name: str = "value") -> Any:
        trace.uses(self.base)
        if "_is_param" in vars(self.base):
            trace.state(self.parts, name)
        else:  # It may be as new as the step, and keeps one part for good.
            trace.uses(self.parts[name])
        return self.parts[name]

    def hold(self, part: Tensor, shape: Any = None) -> Tensor:
        """Take a part of another device or dtype. Return the self that was, for `become`."""
        before, self.parts["value"] = (
            Sharded.of(part, self.shape if shape is None else shape, self.shards),
            part,
        )
        become(self, before)
        return before

    def on_host(self) -> Tensor:
        """The whole, detached. It compiles nothing."""
        (part,), base = self.shards.backend.read([self.part()]), self.base
        (whole,) = self.shards.gather([part], [tuple(base.shape)], base.label)
        return whole if self.source is None else self.derive(whole)

    def gathered(self) -> Tensor:
        """The whole of `base`, detached, on the device of its part."""
        backend, base, part = self.shards.backend, self.base, self.part()
        if backend.holds(part) and backend.prefers_host:
            return backend.upload([base.on_host()])[0]
        return self.shards.gather([part], [tuple(base.shape)], base.label)[0]

    def keep(self, whole: Tensor) -> None:
        """Write this rank's part of a new value of `base`."""
        backend = self.shards.backend
        self.write(self.shards.own_part(backend.read([whole])[0] if backend.prefers_host else whole))

    def write(self, part: Tensor) -> None:
        own, backend = self.part(), self.shards.backend
        backend.write(own, part.to(own.dtype)) if backend.holds(own) else own.copy_(part)
        self._note_write()

    def _note_write(self) -> None:
        torch.autograd.graph.increment_version(self.base)
        if (reader := self.base.reader) is not None:
            reader.forget()

    def _view(self, like: Tensor, derive: Callable[[Tensor], Tensor]) -> "Sharded":
        view = Sharded.shaped(like.shape, self.dtype, self.device)
        view.shards, view.parts, view.source = self.shards, self.parts, self.base
        view.derive = derive if self.is_entire else lambda whole: derive(self.derive(whole))
        return view

    def _whole(self, operator: str) -> Tensor:
        reader = self.base.reader
        whole = self.gathered() if reader is None else reader.whole(self.base, operator)
        whole = whole if self.source is None else self.derive(whole)
        return _Linked.apply(self, whole) if self.requires_grad and torch.is_grad_enabled() else whole

    # What a tensor has

    def detach(self) -> "Sharded":
        return self._view(self, _itself)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, Sharded) and value.parts is self.parts and value.is_entire:
            return
        whole = value.clone() if isinstance(value, Sharded) else value
        if (whole.shape, whole.dtype, whole.device) == (self.shape, self.dtype, self.device):
            return self.keep(whole)
        trace.prevent_replay("changes a sharded tensor's shape, dtype or device. Do that outside the step")
        self.hold(self.shards.own_part(whole), whole.shape)
        return self._note_write()

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        part = self.part("grad") if self.source is None else None
        if part is None or isinstance(part, Hollow):
            return whole_gradient(self) if part is None else part
        (gradient := Sharded.of(part, self.shape, self.shards)).label = f"the gradient of {self.label}"
        return gradient

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        trace.state(self.parts, "grad")
        if isinstance(value, Sharded):
            value = value.part() if value.is_entire else self.shards.own_part(value.clone())
        elif value is not None and not isinstance(value, Hollow):
            value = self.shards.own_part(value)
        self.parts["grad"] = value
        whole_gradient(self, clear=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_entire:
            return self.clone()
        made = Sharded.of(self.part().clone(), self.shape, self.shards).requires_grad_(self.requires_grad)
        vars(made).update({name: vars(self)[name] for name in ("_is_param", "label") if name in vars(self)})
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        whole = self.on_host()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return (torch.nn.Parameter(whole, self.requires_grad) if is_parameter else whole).__reduce_ex__(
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
        name, kwargs = func.__name__, kwargs or {}
        is_property = name in ("__get__", "__set__", "__delete__")
        name = getattr(func.__self__, "__name__", "") if is_property else name
        if name in _NEED_NO_VALUES or (is_property and name not in (*_VIEWS, "real", "imag")):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name == "data_ptr" and (reader := args[0].base.reader) and reader.addressed is not None:
            reader.addressed.append(args[0]._whole(name))
            return reader.addressed[-1].data_ptr()
        if name in _ADDRESSES:
            raise DDPXError(f"A sharded tensor has no {name}(). Pass its cpu(), taken on every rank.")
        first = args[0] if args else next(iter(kwargs.values()))
        if (name.endswith("_") and not name.endswith("__")) or name in _OPERATORS_IN_PLACE:
            return _in_place(name, func, first, args, kwargs)
        if "out" in kwargs:
            return _in_place(name, func, kwargs["out"], args, kwargs)
        if isinstance(first, cls) and (result := _ungathered(name, func, first, args, kwargs)) is not None:
            return result
        return _on_wholes(name, func, args, kwargs)


def _itself(whole: Tensor) -> Tensor:
    return whole


def _among(value: Any) -> list[Sharded]:
    return list({id(each): each for each in tree_leaves(value) if isinstance(each, Sharded)}.values())


def _call(func: Any, args: Any, kwargs: Any, replace: Callable[[Any], Any]) -> Any:
    args, kwargs = tree_map_only(Sharded, replace, (args, kwargs))
    return func(*args, **kwargs)


def _on_wholes(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    sharded = _among((args, kwargs))
    if not sharded:
        raise DDPXError(f"{name} got a sharded tensor inside an object. Pass its clone().")
    wholes = {id(each): each._whole(name) for each in sharded}
    versions = [each._version for each in wholes.values() if not each.is_inference()]
    reader = sharded[0].base.reader
    with reader.saving_no_weights() if reader else contextlib.nullcontext():
        result = _call(func, args, kwargs, lambda each: wholes[id(each)])
    if versions != [each._version for each in wholes.values() if not each.is_inference()]:
        raise DDPXError(f"{name} changes {sharded[0].base.label}, which is sharded. Use copy_ for that.")
    return result


def _ungathered(name: str, func: Any, first: Sharded, args: Any, kwargs: Any) -> Any:
    """The result, if it needs no whole on the device."""
    if name == "_has_compatible_shallow_copy_type":
        return True
    if name == "detach":
        return first.detach()
    if name.endswith("_like") or name.startswith("new_"):
        return _call(func, args, kwargs, lambda each: each.part().new_zeros(()).expand(each.shape))
    if name in _CONVERSIONS:
        empty = torch.empty(0, dtype=first.dtype, device=first.device)
        converted = _call(func, args, kwargs, lambda each: empty if each is first else each.new_empty(0))
        if (converted.dtype, converted.device) == (first.dtype, first.device):
            return first
    if first.requires_grad and torch.is_grad_enabled():
        return None
    if name == "cpu":
        return first.on_host()
    if name in _VIEWS and not any(isinstance(each, Tensor) for each in tree_leaves((args[1:], kwargs))):
        return _lazy_view(first, lambda whole: func(whole, *args[1:], **kwargs))
    order = (*args[1:], *(value for value in kwargs.values() if value is not None and value is not False))
    if name in ("norm", "linalg_vector_norm") and order in ((), (2,), ("fro",)) and first.is_entire:
        return _norm(first)
    return None


def _norm(tensor: Sharded) -> Tensor:
    backend, own = tensor.shards.backend, tensor.part()
    part = backend.read([own])[0] if backend.prefers_host else own
    squares = part.to(torch.promote_types(part.dtype, torch.float32)).abs().square().sum()
    return tensor.shards.holders.all_reduce(squares).sqrt().to(own.device, part.dtype.to_real())


def _lazy_view(tensor: Sharded, derive: Callable[[Tensor], Any]) -> Any:
    """A view of a gathered copy would lose what is written to it."""
    with torch.inference_mode(False):
        made = derive(outline := torch.empty(tensor.shape, device="meta"))
    if isinstance(made, Tensor):
        return tensor._view(made, derive) if made is outline or made._base is outline else None
    return tuple(tensor._view(each, lambda whole, i=i: derive(whole)[i]) for i, each in enumerate(made))  # type: ignore[misc]


def _in_place(name: str, func: Any, written: Any, args: Any, kwargs: Any) -> Any:
    if not (targets := _among(written)):
        return _on_wholes(name, func, args, kwargs)
    if isinstance(written, Sharded) and written.is_entire and _write_parts(name, func, written, args, kwargs):
        return written
    wholes: dict[int, Tensor] = {}
    for target in (each for each in targets if id(each.parts) not in wholes):
        if name in _OVERWRITING and target.is_entire:
            device = "cpu" if target.shards.backend.prefers_host else target.device
            wholes[id(target.parts)] = torch.empty(target.shape, dtype=target.dtype, device=device)
        else:
            wholes[id(target.parts)] = target.gathered()

    def whole_of(tensor: Sharded) -> Tensor:
        whole = wholes[id(tensor.parts)] if id(tensor.parts) in wholes else tensor.gathered()
        return whole if tensor.source is None else tensor.derive(whole)

    with torch.no_grad():
        _call(func, args, kwargs, whole_of)
    for target in targets:
        target.keep(wholes[id(target.parts)])
    return written


def _write_parts(name: str, func: Any, target: Sharded, args: Any, kwargs: Any) -> bool:
    """Whether it could be done with no gather."""
    others = [each for each in tree_leaves((args[1:], kwargs)) if isinstance(each, Tensor)]
    alike = [
        each
        for each in _among(others)
        if each.is_entire
        and each.shape == target.shape
        and each.shards.holders.ranks == target.shards.holders.ranks
    ]
    if name == "copy_" and others[0].shape == target.shape and (alike or not _among(others)):
        target.write(alike[0].part().clone()) if alike else target.keep(others[0])
        return True
    are_scalars = (each.dim() == 0 and not isinstance(each, Sharded) for each in others)
    fits = sum(are_scalars) + len(alike) == len(others) and args and name in _ON_PARTS
    if not fits or bool(alike) != (name in ("add_", "sub_", "lerp_")):
        return False
    with torch.no_grad():
        _call(func, args, kwargs, Sharded.part)
    target._note_write()
    return True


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


@contextlib.contextmanager
def parts_on_host(tensors: list[Sharded]) -> Iterator[None]:
    """Meanwhile their uses gather on the host."""
    with contextlib.ExitStack() as stack:
        for tensor in tensors:
            part = tensor.part()
            before = tensor.hold(tensor.shards.backend.read([part])[0])
            stack.callback(tensor.parts.update, value=part)
            stack.callback(functools.partial(become, tensor, before))
        yield
