"""What each instruction of CPython's reads, calls or changes. One that is not listed ends the observation."""

import builtins
import importlib.util
import operator
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from ddpx.capture import natives
from ddpx.capture.cpython import Instruction, Slots
from ddpx.capture.guards import Unsupported
from ddpx.capture.natives import Category, category_of
from ddpx.capture.observer.arithmetic import PASSES, Outcome
from ddpx.capture.observer.calls import Calls

# These only move values within the frame, or into a container that it is building.
_INERT = """
    NOP RESUME CACHE EXTENDED_ARG POP_TOP PUSH_NULL COPY SWAP PRECALL KW_NAMES LOAD_CONST LOAD_FAST STORE_FAST
    DELETE_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR MAKE_CELL LOAD_CLOSURE COPY_FREE_VARS MAKE_FUNCTION
    BUILD_TUPLE BUILD_LIST BUILD_SLICE BUILD_STRING BUILD_CONST_KEY_MAP LIST_APPEND LIST_TO_TUPLE
    JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    RETURN_VALUE RETURN_CONST RETURN_GENERATOR YIELD_VALUE END_FOR END_SEND CLEANUP_THROW
    PUSH_EXC_INFO POP_EXCEPT RERAISE RAISE_VARARGS CHECK_EXC_MATCH WITH_EXCEPT_START LOAD_ASSERTION_ERROR
    MATCH_MAPPING MATCH_SEQUENCE
"""
_BINARY = "+ add - sub * mul / truediv // floordiv % mod ** pow @ matmul & and | or ^ xor << lshift >> rshift"
_COMPARING = "< lt <= le == eq != ne > gt >= ge"
_OPERATORS = {
    symbol + equals: getattr(operator, f"__{prefix}{name}__")
    for table, forms in ((_BINARY, {"": "", "=": "i"}), (_COMPARING, {"": ""}))
    for symbol, name in zip(table.split()[::2], table.split()[1::2], strict=True)
    for equals, prefix in forms.items()
}
_UNARY = {"UNARY_NEGATIVE": operator.neg, "UNARY_POSITIVE": operator.pos, "UNARY_INVERT": operator.invert}
_CELL = vars(types.CellType)["cell_contents"]
_LOCKS = (type(threading.Lock()), type(threading.RLock()))

Handler = Callable[[Calls, types.FrameType, Slots, Instruction], Outcome | None]
_HANDLERS: dict[str, Handler | None] = dict.fromkeys(_INERT.split())


def handler_of(instruction: Instruction) -> Handler | None:
    return _HANDLERS.get(
        instruction.name.replace("_FORWARD_IF", "_IF").replace("_BACKWARD_IF", "_IF"), _refuse
    )


def _handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def _stack(slots: Slots, step: Instruction, count: int) -> list[Any]:
    return slots.objects[step.top - count : step.top]


def _refuse(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    raise Unsupported(f"has a statement that ddpx does not follow ({step.name}). Move it out of the step")


# Variables


@_handles("LOAD_GLOBAL")
def _load_global(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    calls.guard.memory.read_item(frame.f_globals, step.value)
    if step.value not in frame.f_globals:
        calls.guard.memory.read_item(frame.f_builtins, step.value)


@_handles("STORE_GLOBAL")
def _store_global(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    calls.guard.memory.write_item(frame.f_globals, step.value)


@_handles("LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF")
def _cell(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    memory, cell = calls.guard.memory, slots.objects[step.arg]
    if step.value in frame.f_code.co_freevars and memory.ages.is_old(cell):
        (source := memory.field(cell, _CELL)).name = f"`{step.value}`"
        if step.name == "DELETE_DEREF":
            _refuse(calls, frame, slots, step)
        memory.read(source) if step.name == "LOAD_DEREF" else memory.write(source)


@_handles("IMPORT_NAME")
def _import(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    level, _ = _stack(slots, step, 2)
    name = importlib.util.resolve_name("." * level + step.value, frame.f_globals.get("__package__"))
    if name not in sys.modules or type(builtins.__import__) is not types.BuiltinFunctionType:
        raise Unsupported(f"imports {name}. Do that outside the step")
    calls.guard.memory.read_item(sys.modules, name)


# Attributes and items


@_handles("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
def _load_attribute(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> Outcome:
    calls.attributes.load(slots.objects[step.top - 1], step.value)
    return PASSES


@_handles("LOAD_SUPER_ATTR")
def _load_from_base(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> Outcome:
    _, cls, owner = _stack(slots, step, 3)
    calls.attributes.load_from_base(cls, owner, step.value)
    return PASSES


@_handles("STORE_ATTR")
def _store_attribute(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    value, owner = _stack(slots, step, 2)
    calls.special(owner, "__setattr__", step.value, value)


@_handles("DELETE_ATTR")
def _delete_attribute(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    calls.special(slots.objects[step.top - 1], "__delattr__", step.value)


@_handles("BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR", "BINARY_SLICE", "STORE_SLICE")
def _item(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> Outcome | None:
    action, _, form = step.name.partition("_")
    holder, *key = _stack(slots, step, count := 3 if form == "SLICE" else 2)
    index = slice(*key) if form == "SLICE" else key[0]
    if action == "STORE":
        calls.special(holder, "__setitem__", index, slots.objects[step.top - count - 1])
        return None
    return calls.special(holder, "__getitem__" if action == "BINARY" else "__delitem__", index)


@_handles("CONTAINS_OP")
def _contains(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    item, holder = _stack(slots, step, 2)
    calls.special(holder, "__contains__", item)


@_handles("GET_LEN")
def _length(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    calls.special(slots.objects[step.top - 1], "__len__")


# Operators


@_handles("BINARY_OP", "COMPARE_OP")
def _binary(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> Outcome | None:
    left, right = operands = _stack(slots, step, 2)
    function, category = _OPERATORS[step.value], category_of(type(left))
    if function in natives.IN_PLACE and category is Category.CONTAINER:
        return calls.special(left, f"__{function.__name__}__", right)
    if function in natives.IN_PLACE and category is Category.ATOM:
        function = _OPERATORS[step.value[:-1]]
    if function is operator.add and type(left) is type(right) and type(left) in (list, tuple):
        calls.guard.shallow(left)
        calls.guard.shallow(right)
        return None
    return calls.arithmetic.call(function, operands, {})


@_handles(*_UNARY, "CALL_INTRINSIC_1")
def _unary(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> Outcome | None:
    name = step.value.removeprefix("INTRINSIC_") if step.name == "CALL_INTRINSIC_1" else step.name
    if name in _UNARY:
        return calls.arithmetic.call(_UNARY[name], _stack(slots, step, 1), {})
    if name not in ("LIST_TO_TUPLE", "STOPITERATION_ERROR"):
        _refuse(calls, frame, slots, step)
    return None


@_handles("UNARY_NOT", "POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE", "JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP")
def _truth(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    if type(value := slots.objects[step.top - 1]) is not bool:
        calls.truth(value)


@_handles("IS_OP")
def _identity(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    one, other = _stack(slots, step, 2)
    if type(one) is not type(other):
        return
    for slot, value in enumerate((one, other), step.top - 2):
        # A replay checks which of its tensors are one object.
        calls.guard.itself(value) if category_of(type(value)) is Category.TENSOR else calls.guard.identity(
            value
        )
        if type(value) is int and -5 <= value <= 256:  # A twin must not show.
            slots.replace(slot, value + 0)


@_handles("FORMAT_VALUE")
def _format(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    calls.guard.deep(*_stack(slots, step, 2 if step.arg & 4 else 1))


@_handles("BUILD_SET", "BUILD_MAP", "SET_ADD", "MAP_ADD")
def _hash(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    width, count = 2 if "MAP" in step.name else 1, step.arg if step.name.startswith("BUILD") else 1
    calls.guard.deep(*_stack(slots, step, width * count)[::width])


# Iteration


@_handles("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX")
@_handles("LIST_EXTEND", "DICT_UPDATE", "DICT_MERGE")
def _spread(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    calls.guard.shallow(slots.objects[step.top - 1])


@_handles("SET_UPDATE")
def _spread_and_hash(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    calls.guard.deep(slots.objects[step.top - 1])


@_handles("FOR_ITER", "SEND")
def _advance(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> Outcome | None:
    return calls.advancing(slots.objects[step.top - 1 - (step.name == "SEND")])


@_handles("MATCH_KEYS")
def _match_keys(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    calls.guard.deep(*_stack(slots, step, 2))


@_handles("MATCH_CLASS")
def _match_class(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> None:
    subject, cls, names = _stack(slots, step, 3)
    calls.guard.type_of(subject)
    calls.guard.type_of(cls)
    for name in (*getattr(cls, "__match_args__", ())[: step.arg], *names):
        calls.attributes.load(subject, name)


# Calls


@_handles("BEFORE_WITH")
def _enter(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> Outcome | None:
    manager = slots.objects[step.top - 1]
    return None if type(manager) in _LOCKS else calls.special(manager, "__enter__")


@_handles("CALL")
def _call(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> Outcome | None:
    # Beneath the arguments lie a method and its owner, or nothing and a function.
    function, *args = _stack(slots, step, step.arg + 1 + bool(slots.addresses[step.top - step.arg - 2]))
    if type(getattr(function, "__self__", None) if type(function) in natives.FUNCTIONS else None) in _LOCKS:
        return None if function.__name__ == "__exit__" else calls.call(function, args, {})
    split = len(args) - len(step.keywords)
    return calls.call(function, args[:split], dict(zip(step.keywords, args[split:], strict=True)))


@_handles("CALL_FUNCTION_EX")
def _call_spreading(calls: Calls, frame: types.FrameType, slots: Slots, step: Instruction) -> Outcome | None:
    function, args, *kwargs = _stack(slots, step, 2 + (step.arg & 1))
    calls.guard.shallow(args)
    if issubclass(type(args), tuple | list):
        return calls.call(function, list(args), kwargs[0] if kwargs else {})
    calls.guard.deep(function, args, *kwargs)
    return calls.call(function, (), {}) if category_of(type(function)) is not Category.FUNCTION else None
