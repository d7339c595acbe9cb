"""Tracks Python numbers that change between steps: counters, annealed weights, draws of `torch.rand([])`.

Each is replaced by an equal object that nothing else shares, and is then recognized by its identity.
Arithmetic on it goes into a program, which runs before each replay. Where it meets a tensor it becomes an
input of the graph. Any other use specializes on it: the step is replayed only while it has that value.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ddpx.capture import cpython
from ddpx.capture.guards import GuardFailure, Source, Unsupported, same
from ddpx.capture.program import Program

NUMBERS = (int, float, np.float64)


def _require(value: Any, expected: Any, reason: str) -> None:
    if not (torch.equal(value, expected) if type(value) is torch.Tensor else same(value, expected)):
        raise GuardFailure(reason)


def _generator_state() -> bytes:
    return torch.default_generator.get_state().numpy().tobytes()


class DynamicScalars:
    def __init__(self, line: Callable[[], str]) -> None:
        self.program, self._line = Program(), line
        self.values: dict[int, Any] = {}
        # The registers of those that entered arithmetic on the device.
        self.fed: list[int] = []
        self.registers: dict[int, int] = {}
        self.draws = False
        self._names: dict[int, str] = {}
        self._specialized: set[int] = set()
        self._generator = _generator_state()

    def follow(self, value: Any, source: Source) -> None:
        self._add(value, self.program.call(source.get), source.name)

    def _add(self, value: Any, register: int, name: str) -> Any:
        self.registers[id(value)], self.values[register], self._names[register] = register, value, name
        self._require(self.program.call(type, register), type(value), f"{name} changes its type")
        return value

    def _require(self, register: int, expected: Any, reason: str) -> None:
        self.program.call(_require, register, self.program.constant(expected), self.program.constant(reason))

    def can_derive(self, operands: Sequence[Any]) -> bool:
        known = [id(each) in self.registers for each in operands]
        return any(known) and all(
            k or type(each) in (*NUMBERS, bool) for k, each in zip(known, operands, strict=True)
        )

    def derive(self, function: Callable[..., Any], operands: Sequence[Any], result: Any) -> Any:
        """Record `function(*operands)` in the program. Return what takes the place of `result`."""
        program, known = self.program, [self.registers.get(id(each)) for each in operands]
        name = next(self._names[each] for each in known if each is not None)
        pairs = zip(known, operands, strict=True)
        register = program.call(function, *(program.constant(v) if k is None else k for k, v in pairs))
        if type(result) in NUMBERS:
            return self._add(cpython.unique_copy(result), register, name)
        if type(result) is torch.Tensor and id(result) not in self.registers:
            return self._add(result, register, name)
        self._require(
            register, result, f"{self._line()} takes another branch as {name} changes. Use torch.where"
        )
        return result

    def specialize(self, value: Any) -> None:
        if (register := self.registers.get(id(value))) is not None and register not in self._specialized:
            self._specialized.add(register)
            reason = (
                f"{self._line() or 'it'} uses {self._names[register]}, which keeps changing, for more than "
                "arithmetic. Do that outside the step, and pass the result in as a tensor"
            )
            self._require(register, value.clone() if type(value) is torch.Tensor else value, reason)

    def feed(self, value: Any) -> None:
        if type(value) not in NUMBERS:
            self.specialize(value)
        elif (register := self.registers[id(value)]) not in self.fed:
            self.fed.append(register)

    def draw(self) -> Callable[[Any], Any]:
        """LayerDrop draws even when it is off. A replay draws too, so that later numbers stay the same."""
        before = _generator_state()

        def after(result: Any) -> Any:
            if (
                type(result) is torch.Tensor
                and result.is_cpu
                and result.numel() == 1
                and before == self._generator
            ):
                self._generator, self.draws = _generator_state(), True
                again = functools.partial(torch.rand, result.shape, dtype=result.dtype, device="cpu")
                self._add(result, self.program.call(again), "a number drawn on the host")
            return result

        return after

    def refuse_other_draws(self) -> None:
        if _generator_state() != self._generator:
            raise Unsupported("draws random numbers on the host. Draw on the device, or in the loader")
