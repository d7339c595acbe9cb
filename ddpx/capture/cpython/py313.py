"""What changed in CPython 3.13."""

import ctypes
import dis
from types import CodeType
from typing import Any

from ddpx.capture.cpython.py311 import Instruction, by_opcode
from ddpx.capture.cpython.py312 import Python312

_SPLIT_VALUES, _TO_BOOL = 40, 16


class Python313(Python312):
    # `f_trace_opcodes` now acts on the code object: one frame that turns it off does so for all the others.
    NEEDS_MONITORING = True
    OPERATIONS = Python312.OPERATIONS | by_opcode(
        nothing="LOAD_FAST_LOAD_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST SET_FUNCTION_ATTRIBUTE",
        truth="TO_BOOL",
        inspect_one="FORMAT_SIMPLE CONVERT_VALUE",
        inspect_two="FORMAT_WITH_SPEC",
        call_with_names="CALL_KW",
    )

    def version_offset(self, dictionary: dict[Any, Any]) -> int | None:
        """An object's `__dict__` may share its values with the object, and then misses changes to them."""
        is_split = ctypes.c_ssize_t.from_address(id(dictionary) + _SPLIT_VALUES).value
        return None if is_split else super().version_offset(dictionary)

    def stack_effect(self, each: dis.Instruction, jump: bool) -> int:
        return dis.stack_effect(each.opcode, each.arg, jump=jump)

    def decode(
        self, plain: Instruction, listed: list[dis.Instruction], i: int, code: CodeType
    ) -> Instruction:
        if plain.opname == "COMPARE_OP" and plain.arg & _TO_BOOL:
            return plain._replace(operation="compare_to_bool")
        return super().decode(plain, listed, i, code)
