"""An all-reduce of one array, as an `HloModuleProto`.

torch_xla's own reduces a token beside the array, and a GPU then copies both into one buffer. Its builder has
no collectives, but takes a module whole. The field numbers are those of xla/service/hlo.proto.
"""

from collections.abc import Sequence

# By XLA's PrimitiveType.
_TYPES = {"s32": 4, "s64": 5, "f16": 10, "f32": 11, "bf16": 16}
OPCODES = {"sum": "add", "product": "multiply", "min": "minimum", "max": "maximum"}
Field = tuple[int, int | str | bytes]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _message(*fields: Field) -> bytes:
    parts = []
    for number, value in fields:
        if isinstance(value, int):
            parts += [_varint(number << 3), _varint(value)]
        else:
            data = value.encode() if isinstance(value, str) else value
            parts += [_varint(number << 3 | 2), _varint(len(data)), data]
    return b"".join(parts)


def _shape(dtype: str, *lengths: int) -> bytes:
    """The `ShapeProto` of a scalar or a vector."""
    layout = _message(*((1, 0) for _ in lengths), (16, 1))
    return _message(
        (2, _TYPES[dtype]), *((3, each) for each in lengths), *((6, 0) for _ in lengths), (5, layout)
    )


def _signature(shape: bytes, parameters: int) -> bytes:
    return _message(*[(1, shape)] * parameters, (2, shape), *((3, f"p{i}") for i in range(parameters)))


def _computation(first_id: int, shape: bytes, parameters: int, opcode: str, *attributes: Field) -> bytes:
    """One instruction on its parameters. The computation has `first_id`, and those have the next."""

    def instruction(index: int, opcode: str, *fields: Field) -> Field:
        number = first_id + 1 + index
        return 2, _message((1, f"{opcode}.{number}"), (2, opcode), (3, shape), (35, number), *fields)

    operands = [(36, first_id + 1 + index) for index in range(parameters)]
    return _message(
        (1, f"{opcode}_of.{first_id}"),
        *(instruction(index, "parameter", (9, index)) for index in range(parameters)),
        instruction(parameters, opcode, *operands, *attributes),
        (4, _signature(shape, parameters)),
        (5, first_id),
        (6, first_id + 1 + parameters),
    )


def all_reduce(dtype: str, length: int, op: str, groups: Sequence[Sequence[int]]) -> bytes:
    combine, entry, shape = 1, 5, _shape(dtype, length)
    replica_groups = [(49, _message(*((1, replica) for replica in group))) for group in groups]
    return _message(
        (1, "all_reduce"),
        (2, f"all-reduce_of.{entry}"),
        (3, _computation(combine, _shape(dtype), 2, OPCODES[op])),
        (3, _computation(entry, shape, 1, "all-reduce", (38, combine), *replica_groups)),
        (4, _signature(shape, 1)),
        (5, entry),
        (6, entry),
    )
