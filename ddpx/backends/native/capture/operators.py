"""What the recorder must know of an operator, taken from its schema and its tags."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, _SchemaArgType, _SchemaArgument  # type: ignore[attr-defined]
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

_RECORDED = ("aten", "prims", "torchvision")
# Their results' shapes depend on values, though no tag says so.
_UNTAGGED = ("_pack_padded_sequence", "_nested_tensor_from_mask", "_nested_tensor_from_mask_left_aligned")
# Under a dispatch mode, autograd takes another formula for one operand of these, which rounds differently.
# In each, the usual formula reads from the device. tests/native/operators.py finds them.
OTHER_GRADIENT = {aten.prod: 0, aten.cumprod: 0, aten.cumprod_: 0, aten.masked_fill: 2, aten.masked_fill_: 2}


class Operator(NamedTuple):
    # The positions and names of the arguments that it may write to.
    writes: tuple[tuple[int, str], ...]
    is_known: bool
    is_collective: bool
    may_draw: bool
    may_read: bool
    # Inference mode leaves such an operator whole, and its parts may read.
    is_composite: bool
    changes_layout: bool


@functools.cache
def describe(operator: OpOverload) -> Operator:
    schema, tags, name = operator._schema, operator.tags, operator.name()
    # Unlike the schema itself, this knows that batch norm writes to its running statistics.
    info = torch._C._SchemaInfo(schema)
    writes = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if info.is_mutable(_SchemaArgument(_SchemaArgType.input, position))
    )
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    is_composite = torch._C._dispatch_has_kernel(name) and has_kernel(DispatchKey.CompositeImplicitAutograd)
    is_tagged = torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags
    return Operator(
        writes=writes,
        is_known=operator.namespace in _RECORDED,
        is_collective=operator.namespace == "_c10d_functional",
        may_draw=torch.Tag.nondeterministic_seeded in tags,
        may_read=is_tagged or operator.namespace == "torchvision" or operator._opname in _UNTAGGED,
        is_composite=is_composite and not any(map(has_kernel, (DispatchKey.CPU, DispatchKey.CUDA))),
        changes_layout=torch.Tag.inplace_view in tags,
    )


def out_of_place(operator: OpOverload) -> OpOverload:
    """`transpose.int` for `transpose_.default`."""

    def types(overload: OpOverload) -> list[Any]:
        return [each.type for each in overload._schema.arguments]

    packet = getattr(aten, operator._opname.removesuffix("_"))
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next(each for each in overloads if types(each) == types(operator))


def needs_values(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the operands' shapes leave its result open, as a mask leaves that of `index`."""
    args, kwargs = tree_map_only(Tensor, lambda each: torch.empty_like(each, device="meta"), (args, kwargs))
    try:
        operator(*args, **kwargs)
    except Exception:  # Each meta kernel refuses in its own way.
        return True
    return False
