"""What each instruction reads, calls or changes. `cpython/` says which function here handles which opcode."""

import builtins
import importlib.util
import operator
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from ddpx.capture import cpython, natives
from ddpx.capture.cpython.frames import Slots
from ddpx.capture.cpython.py311 import Instruction
from ddpx.capture.guards import Source, Unsupported
from ddpx.capture.natives import Category, category_of
from ddpx.capture.observer.arithmetic import PASSES, Outcome
from ddpx.capture.observer.calls import Calls

_BINARY = "+ add - sub * mul / truediv // floordiv % mod ** pow @ matmul & and | or ^ xor << lshift >> rshift"
_COMPARING = "< lt <= le == eq != ne > gt >= ge"
_OPERATORS = {
    symbol + equals: getattr(operator, f"__{prefix}{name}__")
    for table, forms in ((_BINARY, {"": "", "=": "i"}), (_COMPARING, {"": ""}))
    for symbol, name in zip(table.split()[::2], table.split()[1::2], strict=True)
    for equals, prefix in forms.items()
}
_CELL = vars(types.CellType)["cell_contents"]
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
Handler = Callable[["Handlers", Instruction], Outcome | None]


class Handlers:
    """For one running frame. Each public method is an operation, called before its instruction runs."""

    __slots__ = ("_builtins", "_calls", "_code", "_globals", "_guard", "_memory", "_operands", "_slots")

    def __init__(self, calls: Calls, frame: types.FrameType, slots: Slots) -> None:
        self._calls, self._guard, self._memory = calls, calls.guard, calls.guard.memory
        self._code, self._globals, self._builtins = frame.f_code, frame.f_globals, frame.f_builtins
        self._slots, self._operands = slots, slots.operands

    nothing = None

    def refuse(self, step: Instruction) -> None:
        raise Unsupported(
            f"has a statement that ddpx does not follow ({step.opname}). Move it out of the step"
        )

    # Variables

    def load_global(self, step: Instruction) -> None:
        self._memory.read_item(self._globals, step.value)
        if step.value not in self._globals:
            self._memory.read_item(self._builtins, step.value)

    def store_global(self, step: Instruction) -> None:
        self._memory.write_item(self._globals, step.value)

    def _old_cell(self, step: Instruction) -> Source | None:
        if step.value not in self._code.co_freevars:
            return None
        if not self._memory.ages.is_old(cell := self._slots.load(step.arg)):
            return None
        source = self._memory.field(cell, _CELL)
        source.name = f"`{step.value}`"
        return source

    def load_cell(self, step: Instruction) -> None:
        if source := self._old_cell(step):
            self._memory.read(source)

    def store_cell(self, step: Instruction) -> None:
        if source := self._old_cell(step):
            self._memory.write(source)

    def delete_cell(self, step: Instruction) -> None:
        if self._old_cell(step):
            self.refuse(step)

    def import_module(self, step: Instruction) -> None:
        level, _ = self._operands(step, 2)
        name = importlib.util.resolve_name("." * level + step.value, self._globals.get("__package__"))
        if name not in sys.modules or type(builtins.__import__) is not types.BuiltinFunctionType:
            raise Unsupported(f"imports {name}. Do that outside the step")
        self._memory.read_item(sys.modules, name)

    # Attributes and items

    def load_attribute(self, step: Instruction) -> Outcome:
        self._calls.attributes.load(self._slots.load(step.top - 1), step.value)
        return PASSES

    def load_from_base(self, step: Instruction) -> Outcome:
        _, cls, owner = self._operands(step, 3)
        self._calls.attributes.load_from_base(cls, owner, step.value)
        return PASSES

    def load_special(self, step: Instruction) -> None:
        self._guard.type_of(owner := self._slots.load(step.top - 1))
        self._guard.type_of(self._guard.lookup(type(owner), step.value))

    def store_attribute(self, step: Instruction) -> None:
        value, owner = self._operands(step, 2)
        self._calls.special(owner, "__setattr__", step.value, value)

    def delete_attribute(self, step: Instruction) -> None:
        self._calls.special(self._slots.load(step.top - 1), "__delattr__", step.value)

    def load_item(self, step: Instruction) -> Outcome | None:
        holder, key = self._operands(step, 2)
        return self._calls.special(holder, "__getitem__", key)

    def load_slice(self, step: Instruction) -> Outcome | None:
        holder, start, stop = self._operands(step, 3)
        return self._calls.special(holder, "__getitem__", slice(start, stop))

    def store_item(self, step: Instruction) -> None:
        value, holder, key = self._operands(step, 3)
        self._calls.special(holder, "__setitem__", key, value)

    def store_slice(self, step: Instruction) -> None:
        value, holder, start, stop = self._operands(step, 4)
        self._calls.special(holder, "__setitem__", slice(start, stop), value)

    def delete_item(self, step: Instruction) -> Outcome | None:
        holder, key = self._operands(step, 2)
        return self._calls.special(holder, "__delitem__", key)

    def contains(self, step: Instruction) -> None:
        item, holder = self._operands(step, 2)
        self._calls.special(holder, "__contains__", item)

    def length(self, step: Instruction) -> None:
        self._calls.special(self._slots.load(step.top - 1), "__len__")

    # Operators

    def binary(self, step: Instruction) -> Outcome | None:
        left, right = operands = self._operands(step, 2)
        function, category = _OPERATORS[step.value], category_of(type(left))
        if function in natives.IN_PLACE and category is Category.CONTAINER:
            return self._calls.special(left, f"__{function.__name__}__", right)
        if function in natives.IN_PLACE and category is Category.ATOM:
            function = _OPERATORS[step.value[:-1]]
        if function is operator.add and type(left) is type(right) and type(left) in (list, tuple):
            self._guard.shallow(left)
            self._guard.shallow(right)
            return None
        return self._calls.arithmetic.call(function, operands, {})

    def compare_to_bool(self, step: Instruction) -> Outcome | None:
        return self._calls.arithmetic.compare_to_bool(_OPERATORS[step.value], self._operands(step, 2))

    def negate(self, step: Instruction) -> Outcome | None:
        return self._calls.arithmetic.call(operator.neg, self._operands(step, 1), {})

    def positive(self, step: Instruction) -> Outcome | None:
        return self._calls.arithmetic.call(operator.pos, self._operands(step, 1), {})

    def invert(self, step: Instruction) -> Outcome | None:
        return self._calls.arithmetic.call(operator.invert, self._operands(step, 1), {})

    def truth(self, step: Instruction) -> None:
        if type(value := self._slots.load(step.top - 1)) is not bool:
            self._calls.truth(value)

    def identity(self, step: Instruction) -> None:
        one, other = self._operands(step, 2)
        if type(one) is not type(other):
            return
        for slot, value in enumerate((one, other), step.top - 2):
            if category_of(type(value)) is Category.TENSOR:
                self._guard.itself(value)  # A replay checks which of its tensors are one object.
            else:
                self._guard.identity(value)
            if type(value) is int and value in cpython.PYTHON.SMALL_INTEGERS:
                self._slots.replace(slot, value + 0)  # A dynamic scalar's own identity must not show.

    def inspect_one(self, step: Instruction) -> None:
        """C code formats, hashes or compares the operand, and may see all that it holds."""
        self._guard.deep(*self._operands(step, 1))

    def inspect_two(self, step: Instruction) -> None:
        self._guard.deep(*self._operands(step, 2))

    def build_set(self, step: Instruction) -> None:
        self._guard.deep(*self._operands(step, step.arg))

    def build_dict(self, step: Instruction) -> None:
        self._guard.deep(*self._operands(step, 2 * step.arg)[::2])

    def add_to_dict(self, step: Instruction) -> None:
        self._guard.deep(self._slots.load(step.top - 2))

    # Iteration

    def spread(self, step: Instruction) -> None:
        self._guard.shallow(self._slots.load(step.top - 1))

    def advance(self, step: Instruction) -> Outcome | None:
        return self._calls.advancing(self._slots.load(step.top - 1))

    def send(self, step: Instruction) -> Outcome | None:
        return self._calls.advancing(self._slots.load(step.top - 2))

    def match_class(self, step: Instruction) -> None:
        subject, cls, names = self._operands(step, 3)
        self._guard.type_of(subject)
        self._guard.type_of(cls)
        for name in (*getattr(cls, "__match_args__", ())[: step.arg], *names):
            self._calls.attributes.load(subject, name)

    # Calls. Beneath the arguments lie a method and its owner, or a function and an empty slot.

    def enter(self, step: Instruction) -> Outcome | None:
        manager = self._slots.load(step.top - 1)
        return None if type(manager) in _LOCKS else self._calls.special(manager, "__enter__")

    def call(self, step: Instruction) -> Outcome | None:
        function, *args = self._operands(step, step.arg + 2)
        return self._call(function, args, step.value)

    def call_with_names(self, step: Instruction) -> Outcome | None:
        function, *args, names = self._operands(step, step.arg + 3)
        return self._call(function, args, names)

    def _call(self, function: Any, args: list[Any], names: tuple[str, ...]) -> Outcome | None:
        if type(function) in natives.FUNCTIONS and function.__name__ in ("__enter__", "__exit__"):
            owner = getattr(function, "__self__", args[0] if args else None)
            if type(owner) in _LOCKS:  # A `with` block leaves its lock as it was.
                return None
        split = len(args) - len(names)
        return self._calls.call(function, args[:split], dict(zip(names, args[split:], strict=True)))

    def call_spreading(self, step: Instruction) -> Outcome | None:
        function, args, *kwargs = self._operands(step, 3 + (step.arg & 1))
        self._guard.shallow(args)
        if issubclass(type(args), tuple | list):
            return self._calls.call(function, list(args), kwargs[0] if kwargs else {})
        self._guard.deep(function, args, *kwargs)
        if category_of(type(function)) is Category.FUNCTION:
            return None
        return self._calls.call(function, (), {})
