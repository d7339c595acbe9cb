"""What changed in CPython 3.14."""

import dis
from types import CodeType
from typing import Any

from ddpx.capture.cpython.py311 import Instruction, by_opcode
from ddpx.capture.cpython.py313 import Python313


class Python314(Python313):
    LOCALS, SMALL_INTEGER_FLAG, BORROWED = 80, 4, 1
    OPERATIONS = Python313.OPERATIONS | by_opcode(
        nothing="""
            LOAD_FAST_BORROW LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_SMALL_INT LOAD_COMMON_CONSTANT NOT_TAKEN
            POP_ITER
        """,
        load_special="LOAD_SPECIAL",
    )

    def version_offset(self, dictionary: dict[Any, Any]) -> int | None:
        return None

    def decode(
        self, plain: Instruction, listed: list[dis.Instruction], i: int, code: CodeType
    ) -> Instruction:
        if plain.opname == "BINARY_OP" and listed[i].argrepr == "[]":
            return plain._replace(operation="load_item")
        if plain.opname == "LOAD_SPECIAL":
            return plain._replace(value=listed[i].argrepr)
        if plain.opname == "CALL_FUNCTION_EX":  # It always has a slot for keywords, which may be empty.
            return plain._replace(arg=1)
        return super().decode(plain, listed, i, code)
