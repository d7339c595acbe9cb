"""A list of calls with no branch: the little of a step's Python that a replay repeats."""

from collections.abc import Callable
from typing import Any


class Program:
    """A register holds a constant, a value that `run` is given, or the result of a call on earlier ones."""

    def __init__(self) -> None:
        self.registers: list[Any] = []
        self.calls: list[tuple[int, Callable[..., Any], tuple[int, ...]]] = []

    def constant(self, value: Any) -> int:
        self.registers.append(value)
        return len(self.registers) - 1

    def call(self, function: Callable[..., Any], *operands: int) -> int:
        self.calls.append((register := self.constant(None), function, operands))
        return register

    def filled(self, given: dict[int, Any]) -> list[Any]:
        registers = self.registers.copy()
        for register, value in given.items():
            registers[register] = value
        return registers

    def run(self, given: dict[int, Any]) -> list[Any]:
        registers = self.filled(given)
        read = registers.__getitem__
        for register, function, operands in self.calls:
            registers[register] = function(*map(read, operands))
        return registers
