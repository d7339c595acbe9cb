"""Run any torch function on sharded tensors, with the effect that it would have on whole ones.

In general a call gathers its arguments and runs on the wholes. What it wrote goes back into the shards, and
a result that aliases a whole becomes a sharded view. All else here only saves gathers.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ddpx.errors import DDPXError
from ddpx.parallel.fsdp.probe import Alias, Findings, follow, keeps_statistics, probe
from ddpx.wrapper_tensor import has_strides, needs_no_values

aten = torch.ops.aten


def _methods(names: str) -> frozenset[Any]:
    return frozenset(getattr(Tensor, name) for name in names.split())


_LEAVES = (Tensor, int, float, str, torch.dtype, torch.device, type(None))
_ADDRESSES = _methods("data_ptr untyped_storage _typed_storage storage __dlpack__")
# No operator shows that these write.
_THROUGH_A_POINTER = _methods("apply_ map_ map2_")
_CONVERSIONS = _methods("to type_as float double half bfloat16 contiguous")
_NORMS = (Tensor.norm, torch.norm, torch.linalg.norm, torch.linalg.vector_norm)
# Autocast casts every argument of these, so a weight may arrive in its dtype already.
LOWERED_BY_AUTOCAST = frozenset(
    [
        *(F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
        *(torch.matmul, torch.addmm, torch.mm, torch.bmm, F.multi_head_attention_forward),
        *_methods("matmul __matmul__ addmm mm bmm"),
    ]
)
_OF_THE_LAYOUT_ALONE = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
}
_OVERWRITING = {aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_}
# They act on each element, and leave the padding at 0: with a number, or else with another sharded tensor.
_ON_SHARDS = {aten.zero_, aten.mul_, aten.div_}
_BETWEEN_SHARDS = {aten.add_, aten.sub_, aten.lerp_}


def call(kind: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`kind` is `ShardedTensor`, whose module imports this one."""
    if needs_no_values(func):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    return _Call(kind, func, args, kwargs).run()


class _Call:
    def __init__(self, kind: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.kind, self.func, self.args, self.kwargs = kind, func, args, kwargs
        given = [*args, *kwargs.values()]
        # pytree takes longer than most operators, and most calls have no container for it to look into.
        self.is_flat = all(isinstance(each, _LEAVES) for each in given)
        leaves = given if self.is_flat else tree_leaves((args, kwargs))
        self.tensors: list[Any] = [each for each in leaves if isinstance(each, Tensor)]
        self.sharded: list[Any] = list({id(t): t for t in self.tensors if isinstance(t, kind)}.values())
        if not self.sharded:
            raise DDPXError(f"{func.__name__} got a sharded tensor inside an object. Pass its clone().")
        self.first = self.sharded[0]
        self.is_on_first = self.tensors[0] is self.first

    def run(self) -> Any:
        func, first = self.func, self.first
        if func in LOWERED_BY_AUTOCAST and "out" not in self.kwargs:
            return self._with_wholes(lambda each: each.within(each.whole(may_be_lowered=True)))
        if func is torch._has_compatible_shallow_copy_type:
            return True
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            return self._differentiate()
        if func in _ADDRESSES:
            return self._address()
        if func is Tensor.cpu:
            is_linked = first.requires_grad and torch.is_grad_enabled()
            return first.within(first.whole()).to("cpu", copy=True) if is_linked else first.on_host()
        if func in (Tensor.numpy, Tensor.__array__) and first.is_cpu:
            return first.array(lambda values: func(values, *self.args[1:], **self.kwargs))
        if (result := self._conversion() if func in _CONVERSIONS else self._norm()) is not None:
            return result
        if func in _THROUGH_A_POINTER and self.is_on_first:
            values = follow(first.path, whole := first.gathered())
            self._with(lambda each: values if each is first else each.on_host())
            first.keep(whole)
            return first
        found = probe(func, self.args, self.kwargs, self.tensors, self._outline)
        if found.is_complete and not found.writes and self._are_views(found.result):
            return tree_map_only(Alias, self._view, found.result)
        if (
            getattr(found.stopped_at, "overloadpacket", None) in _OF_THE_LAYOUT_ALONE
            and self._is_one_operator()
        ):
            return self._with(lambda each: each.local_shard().new_zeros(()).expand(each.shape))
        if found.is_complete and len(found.writes) == 1 and self._write_shards(*found.writes[0]):
            return tree_map_only(Alias, self._view, found.result)
        return self._in_general(found)

    def _with(self, replace: Callable[[Any], Any]) -> Any:
        def replaced(value: Any) -> Any:
            return replace(value) if isinstance(value, self.kind) else value

        if self.is_flat:
            return self.func(
                *map(replaced, self.args), **{key: replaced(each) for key, each in self.kwargs.items()}
            )
        args, kwargs = tree_map(replaced, (self.args, self.kwargs))
        return self.func(*args, **kwargs)

    def _with_wholes(self, replace: Callable[[Any], Tensor]) -> Any:
        given, unsharder = {id(each): replace(each) for each in self.sharded}, self.first.base.unsharder
        with unsharder.saving_no_weights() if unsharder else contextlib.nullcontext():
            return self._with(lambda each: given[id(each)])

    def _of(self, alias: Alias) -> Any:
        return self.tensors[alias.position]

    def _is_entire(self, alias: Alias) -> bool:
        return self._of(alias).is_entire and not alias.path

    def _is_one_operator(self) -> bool:
        """Whether the function is native. One in Python may do more after the probe has stopped it."""
        return not hasattr(self.func, "__code__")

    # The general way

    def _in_general(self, found: Findings) -> Any:
        writes = [(op, alias) for op, alias in found.writes if isinstance(self._of(alias), self.kind)]
        for operator, alias in writes:
            _refuse_if_unsound(operator, self._of(alias))
        # Tensors that share a shard get one whole, so that each sees what is written through another.
        holders = {id(each.local_shard()): each for each in reversed(self.sharded)}
        holders |= {id(self._of(alias).local_shard()): self._of(alias) for _, alias in writes}
        written = {id(self._of(alias).local_shard()) for _, alias in writes}
        wholes = {
            key: self._to_write(each, writes[0]) if key in written else each.whole()
            for key, each in holders.items()
        }
        versions = {key: whole._version for key, whole in wholes.items()}
        with torch.no_grad() if writes else contextlib.nullcontext():
            given = {id(each): each.within(wholes[id(each.local_shard())]) for each in self.sharded}
            result = self._with_wholes(lambda each: given[id(each)])
        if reshaped := [each for each in self.sharded if given[id(each)].shape != each.shape]:
            raise _layout_error(self.func.__name__, reshaped[0])
        for key, whole in wholes.items():
            if key in written or whole._version != versions[key]:
                holders[key].keep(whole)

        def in_place_of(value: Tensor) -> Tensor:
            for each in self.sharded:
                if value is given[id(each)]:
                    return each
            for each in self.sharded:
                if (like := _outline_in(wholes[id(each.local_shard())], value)) is not None:
                    return each.view_of_whole(value, like)
            return value

        is_long_list = isinstance(result, list) and result and not isinstance(result[0], Tensor)
        return result if is_long_list else tree_map_only(Tensor, in_place_of, result)

    def _to_write(self, tensor: Any, first_write: tuple[Any, Alias]) -> Tensor:
        """A private whole to write to, since the running block may have saved its own for backward."""
        operator, alias = first_write
        is_alone = (
            sum(
                isinstance(each, self.kind) and each.local_shard() is tensor.local_shard()
                for each in self.tensors
            )
            == 1
        )
        if (
            operator.overloadpacket in _OVERWRITING
            and self._of(alias) is tensor
            and self._is_entire(alias)
            and is_alone
        ):
            device = "cpu" if tensor.spec.backend.prefers_host else tensor.device
            with torch.inference_mode(False):
                return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        return tensor.gathered()

    # With no gather

    def _outline(self, tensor: Any) -> Tensor:
        if isinstance(tensor, self.kind):
            return tensor.outline()
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    def _are_views(self, result: Any) -> bool:
        """Whether `result` has only views. On meta tensors, a move between devices looks like one too."""
        leaves = tree_leaves(result)
        is_one_device = len({each.device for each in self.tensors}) == 1
        return bool(leaves) and all(
            isinstance(each, Alias) and (each.path or is_one_device) for each in leaves
        )

    def _view(self, alias: Alias) -> Tensor:
        if isinstance(self._of(alias), self.kind):
            return self._of(alias).view_by(alias.path, alias.outline)
        return follow(alias.path, self._of(alias))

    def _conversion(self) -> Tensor | None:
        """Handles a conversion that changes nothing, as `Module.to` makes, or that goes to "meta"."""
        first, outline = self.first, self.first.outline()
        if not self.is_on_first or not outline.is_contiguous() or "memory_format" in self.kwargs:
            return None
        empty = torch.empty(0, dtype=first.dtype, device=first.device)
        converted = self._with(lambda each: empty if each is first else each.local_shard().new_empty(0))
        if converted.is_meta:
            return outline.to(converted.dtype)
        return first if converted is empty else None

    def _norm(self) -> Tensor | None:
        tensor = self.first
        if (
            self.func not in _NORMS
            or not tensor.is_entire
            or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return None
        options = {
            name: value for name, value in self.kwargs.items() if value is not None and value is not False
        }
        order = (*self.args[1:], *options.values())
        is_spectral = self.func is torch.linalg.norm and order
        if is_spectral or options.keys() - {"p", "ord"} or order not in ((), (2,), ("fro",)):
            return None
        backend, own = tensor.spec.backend, tensor.local_shard()
        shard = backend.read([own])[0] if backend.prefers_host else own
        squares = shard.to(torch.promote_types(shard.dtype, torch.float32)).abs().square().sum()
        return tensor.spec.shard_group.all_reduce(squares).sqrt().to(own.device, shard.dtype.to_real())

    def _write_shards(self, operator: Any, alias: Alias) -> bool:
        """Whether the call's one write could be done shard by shard."""
        target, others, packet = self.first, self.tensors[1:], operator.overloadpacket
        if self._of(alias) is not target or not self.is_on_first or not self._is_entire(alias):
            return False
        alike = [each for each in others if isinstance(each, self.kind) and _are_sharded_alike(each, target)]
        if packet is aten.copy_ and self._is_one_operator() and len(others) == 1:
            if alike:
                target.write(alike[0].local_shard().clone())
            elif isinstance(others[0], self.kind) or others[0].shape != target.shape:
                return False
            else:
                target.keep(others[0])
            return True
        numbers = [each for each in others if each.dim() == 0 and not isinstance(each, self.kind)]
        if len(numbers) + len(alike) < len(others) or packet not in (
            _BETWEEN_SHARDS if alike else _ON_SHARDS
        ):
            return False
        if alike and others[0] is not alike[0]:
            return False
        with torch.no_grad(), target.writing():
            self._with(self.kind.local_shard)
        return True

    # Calls that are about the tensor itself

    def _address(self) -> int:
        tensor, unsharder = self.first, self.first.base.unsharder
        if self.func is not Tensor.data_ptr or unsharder is None or unsharder.addressed is None:
            raise DDPXError(
                f"A sharded tensor has no {self.func.__name__}(). Pass its cpu(), taken on every rank."
            )
        unsharder.addressed.append(follow(tensor.path, tensor.whole()))
        return unsharder.addressed[-1].data_ptr()

    def _differentiate(self) -> Any:
        """Differentiate by the sharded tensor itself, since a gathered copy is not in the graph."""
        args, kwargs = list(self.args), dict(self.kwargs)
        holder: Any
        holder, key = (args, 1) if self.func is torch.autograd.grad else (kwargs, "inputs")
        holder[key] = tree_map_only(self.kind, self.kind.gradient_edge, holder[key])
        args, kwargs = tree_map_only(self.kind, lambda each: each.within(each.whole()), (args, kwargs))
        return self.func(*args, **kwargs)


def _are_sharded_alike(one: Any, other: Any) -> bool:
    return (
        one.is_entire
        and one.shape == other.shape
        and one.spec.shard_group.ranks == other.spec.shard_group.ranks
    )


def _outline_in(whole: Tensor, value: Tensor) -> Tensor | None:
    """If `value` is a view of `whole`, a meta tensor with its shape, strides and offset from the whole."""
    if type(value) is not Tensor or value.layout != torch.strided or value.dtype != whole.dtype:
        return None
    if not has_strides(whole) or not torch._C._is_alias_of(value, whole):  # type: ignore[attr-defined]
        return None
    outline = torch.empty_like(whole, device="meta")
    offset = value.storage_offset() - whole.storage_offset()
    is_inside = 0 <= offset < whole.numel()  # The wholes of one gather may share a buffer.
    return outline.as_strided(value.shape, value.stride(), offset) if is_inside else None


def _layout_error(name: str, tensor: Any) -> DDPXError:
    return DDPXError(
        f"{name} would change the layout of {tensor.base.label}, which is sharded. "
        "Assign a new tensor to its data instead."
    )


def _refuse_if_unsound(operator: Any, tensor: Any) -> None:
    if torch.Tag.inplace_view in operator.tags:
        raise _layout_error(operator.overloadpacket.__name__, tensor)
    if operator.overloadpacket is aten.embedding_renorm_ or keeps_statistics(operator):
        raise DDPXError(
            f"{tensor.base.label} is sharded, and {operator.overloadpacket.__name__} would write to it from "
            "one rank's batch. Make running statistics buffers, and leave max_norm unset."
        )
