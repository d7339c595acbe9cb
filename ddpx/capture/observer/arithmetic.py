"""Pure calls, and what becomes of a dynamic scalar that enters one."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ddpx.capture import natives
from ddpx.capture.guards import MISSING
from ddpx.capture.observer.guard_builder import GuardBuilder

_OF_NUMBERS = (min, max, abs, round, pow, int, float, np.float64, np.clip)
# A number that is given to one of these reaches the device as it is, but for its dtype.
_STEMS = "add sub mul div truediv addcmul addcdiv lerp fill full full_like tensor as_tensor"
_FEEDING = frozenset(prefix + stem for stem in _STEMS.split() for prefix in ("", "i", "r", "foreach_"))


class Outcome(NamedTuple):
    """What is left to do once an instruction has run."""

    # Takes its result, or `MISSING` if it raised, and returns what to go on with.
    after: Callable[[Any], Any] | None = None
    # Whether what Python code returns meanwhile goes straight to the stack, unseen by C.
    passes: bool = False


PASSES = Outcome(passes=True)


class Arithmetic:
    def __init__(self, guard: GuardBuilder) -> None:
        self._guard, self._scalars = guard, guard.memory.scalars

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Outcome | None:
        if not kwargs and self._scalars.can_derive(args) and _takes_numbers(function):
            return Outcome(functools.partial(self._derive, function, args))
        if function is torch.rand and not self._guard.memory.capturer.captures_host_draws:
            self._guard.deep(*args, *kwargs.values())
            return Outcome(self._scalars.draw())
        return self._on_tensors(function.__name__, [*args, *kwargs.values()])

    def compare_to_bool(self, comparison: Any, operands: Sequence[Any]) -> Outcome | None:
        if self._scalars.can_derive(operands):
            return Outcome(functools.partial(self._derive, _is_true, [comparison, *operands]))
        return self.call(comparison, operands, {})

    def method(self, name: str, owner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Outcome | None:
        if name == "item" and not args and id(owner) in self._scalars.registers:
            return Outcome(functools.partial(self._derive, type(owner).item, [owner]))
        return self._on_tensors(name, [owner, *args, *kwargs.values()])

    def _derive(self, function: Any, operands: Sequence[Any], result: Any) -> Any:
        for operand in operands:
            if result is MISSING or id(operand) not in self._scalars.registers:
                self._guard.specialize(operand)
        return result if result is MISSING else self._scalars.derive(function, operands, result)

    def _on_tensors(self, name: str, operands: list[Any]) -> Outcome | None:
        known = self._scalars.registers if name.strip("_") in _FEEDING else ()
        changing = [each for each in operands if id(each) in known]
        self._guard.deep(*(each for each in operands if id(each) not in known))
        return Outcome(functools.partial(self._feed, changing, operands[0])) if changing else None

    def _feed(self, changing: list[Any], first: Any, result: Any) -> Any:
        is_of_a_list = (
            type(first) in (list, tuple) and len(first) > 0 and not isinstance(result, torch.Tensor)
        )
        is_on_device = self._guard.memory.is_device_tensor
        is_fed = all(
            is_on_device(each) and each.is_floating_point() for each in (first if is_of_a_list else [result])
        )
        for number in changing:
            if is_fed:
                self._scalars.feed(number)
            else:
                self._scalars.specialize(number)
        return result


def _is_true(comparison: Any, left: Any, right: Any) -> bool:
    return bool(comparison(left, right))


def _takes_numbers(function: Any) -> bool:
    if function in _OF_NUMBERS or isinstance(function, np.ufunc):
        return True
    is_native = type(function) is type(operator.add) and function not in natives.IN_PLACE
    return is_native and natives.module_of(function) in ("math", "_operator")
