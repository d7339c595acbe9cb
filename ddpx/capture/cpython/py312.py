"""What changed in CPython 3.12."""

import dis
from types import CodeType

from ddpx.capture.cpython.py311 import Instruction, Python311, by_opcode

_INTRINSICS = by_opcode(
    nothing="INTRINSIC_LIST_TO_TUPLE INTRINSIC_STOPITERATION_ERROR", positive="INTRINSIC_UNARY_POSITIVE"
)


class Python312(Python311):
    FUNCTION = 16
    OPERATIONS = Python311.OPERATIONS | by_opcode(
        nothing="""
            LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE RETURN_CONST END_FOR
            END_SEND CLEANUP_THROW
        """,
        load_from_base="LOAD_SUPER_ATTR",
        load_slice="BINARY_SLICE",
        store_slice="STORE_SLICE",
        truth="POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE",
    )

    def decode(
        self, plain: Instruction, listed: list[dis.Instruction], i: int, code: CodeType
    ) -> Instruction:
        if plain.opname == "CALL_INTRINSIC_1":
            return plain._replace(operation=_INTRINSICS.get(listed[i].argrepr, "refuse"))
        return self._refine(plain, listed, i, code)
