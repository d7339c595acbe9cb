"""CPython 3.11's offsets and opcodes. Each later version's file has only what has changed."""

import dis
from types import CodeType
from typing import Any, NamedTuple


class Instruction(NamedTuple):
    # Where its event is reported.
    offset: int
    opname: str
    # Its meaning in words that hold for every version: a function of `observer/instructions.py`.
    operation: str
    arg: int
    value: Any
    # The slot just above the stack's top, before it runs.
    top: int


def by_opcode(**opcodes: str) -> dict[str, str]:
    return {name: operation for operation, names in opcodes.items() for name in names.split()}


class Python311:
    # Offsets in bytes: in a frame object, then in the interpreter's frame, a weak reference and an `int`.
    INNER_FRAME, FUNCTION, LOCALS, REFERENT, INTEGER_SIZE = 24, 0, 72, 16, 16
    SMALL_INTEGERS, SMALL_INTEGER_FLAG = range(-5, 257), 0
    # The bit of a stack slot which says that the slot owns no reference.
    BORROWED = 0
    NEEDS_MONITORING = False
    # Control does not go on to the next instruction.
    ENDS = "RETURN_VALUE RETURN_CONST RAISE_VARARGS RERAISE JUMP_FORWARD JUMP_BACKWARD"
    # Prefixes of those whose results may be new objects that the collector does not track.
    MAKERS = "CALL BINARY_ BUILD_MAP BUILD_CONST_KEY_MAP GET_ITER UNARY_ COMPARE_OP LOAD_ATTR"
    OPERATIONS = by_opcode(
        # These only move values within the frame, or into a container that it is building.
        nothing="""
            NOP RESUME CACHE EXTENDED_ARG POP_TOP PUSH_NULL COPY SWAP PRECALL KW_NAMES LOAD_CONST LOAD_FAST
            STORE_FAST DELETE_FAST MAKE_CELL LOAD_CLOSURE COPY_FREE_VARS MAKE_FUNCTION BUILD_TUPLE BUILD_LIST
            BUILD_SLICE BUILD_STRING BUILD_CONST_KEY_MAP LIST_APPEND LIST_TO_TUPLE JUMP_FORWARD JUMP_BACKWARD
            JUMP_BACKWARD_NO_INTERRUPT POP_JUMP_FORWARD_IF_NONE POP_JUMP_BACKWARD_IF_NONE RETURN_VALUE
            POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_NOT_NONE RETURN_GENERATOR YIELD_VALUE
            PUSH_EXC_INFO POP_EXCEPT RERAISE RAISE_VARARGS CHECK_EXC_MATCH WITH_EXCEPT_START
            LOAD_ASSERTION_ERROR MATCH_MAPPING MATCH_SEQUENCE
        """,
        load_global="LOAD_GLOBAL",
        store_global="STORE_GLOBAL",
        load_cell="LOAD_DEREF",
        store_cell="STORE_DEREF",
        delete_cell="DELETE_DEREF",
        import_module="IMPORT_NAME",
        load_attribute="LOAD_ATTR LOAD_METHOD IMPORT_FROM",
        store_attribute="STORE_ATTR",
        delete_attribute="DELETE_ATTR",
        load_item="BINARY_SUBSCR",
        store_item="STORE_SUBSCR",
        delete_item="DELETE_SUBSCR",
        contains="CONTAINS_OP",
        length="GET_LEN",
        binary="BINARY_OP COMPARE_OP",
        negate="UNARY_NEGATIVE",
        positive="UNARY_POSITIVE",
        invert="UNARY_INVERT",
        truth="""
            UNARY_NOT JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP POP_JUMP_FORWARD_IF_TRUE
            POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_FALSE
        """,
        identity="IS_OP",
        inspect_one="FORMAT_VALUE SET_ADD SET_UPDATE",
        inspect_two="MATCH_KEYS",
        build_set="BUILD_SET",
        build_dict="BUILD_MAP",
        add_to_dict="MAP_ADD",
        spread="GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND DICT_UPDATE DICT_MERGE",
        advance="FOR_ITER",
        send="SEND",
        match_class="MATCH_CLASS",
        enter="BEFORE_WITH",
        call="CALL",
        call_spreading="CALL_FUNCTION_EX",
    )

    def version_offset(self, dictionary: dict[Any, Any]) -> int | None:
        return 24

    def stack_effect(self, each: dis.Instruction, jump: bool) -> int:
        return dis.stack_effect(each.opcode, each.arg, jump=jump) + (each.opname == "RETURN_GENERATOR")

    def decode(
        self, plain: Instruction, listed: list[dis.Instruction], i: int, code: CodeType
    ) -> Instruction:
        """`plain` is `listed[i]` as `OPERATIONS` has it. Correct what depends on its argument or context."""
        first = i
        while listed[first - 1].opname == "EXTENDED_ARG":  # A long instruction is reported at its prefix.
            first -= 1
        # `PRECALL` counts a call's arguments as gone while they are still there.
        top = plain.top + (plain.arg if plain.opname == "CALL" else 0)
        return self._refine(plain._replace(offset=listed[first].offset, top=top), listed, i, code)

    def _refine(
        self, plain: Instruction, listed: list[dis.Instruction], i: int, code: CodeType
    ) -> Instruction:
        if plain.opname == "BINARY_OP":
            return plain._replace(value=listed[i].argrepr)
        if plain.opname == "FORMAT_VALUE" and plain.arg & 4:
            return plain._replace(operation="inspect_two")
        if plain.opname == "CALL":  # Its value is the names of its last arguments.
            while listed[i - 1].opname in ("PRECALL", "EXTENDED_ARG"):
                i -= 1
            before = listed[i - 1]
            return plain._replace(
                value=code.co_consts[before.arg or 0] if before.opname == "KW_NAMES" else ()
            )
        return plain
