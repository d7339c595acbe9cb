"""The values that Python gave a graph, as numbers or tensors on the host, and which are dynamic scalars.

A number reaches the graph through C++, as when autograd saves it, so the link shows only between two
captures: a constant that changed is the number whose two values it took.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ddpx.capture.guards import GuardFailure, same
from ddpx.capture.observer.guard_builder import content_of


def _content(constant: Any) -> Any:
    return content_of(constant) if isinstance(constant, Tensor) else repr(constant)


def _as(constant: Any, number: Any) -> Any:
    if not isinstance(constant, Tensor):
        return float(number) if isinstance(constant, float) or isinstance(number, float) else number
    return (
        torch.tensor(float(number), dtype=torch.float64, device="cpu").to(constant.dtype).view(constant.shape)
    )


def _is_scalar(constant: Any) -> bool:
    return not isinstance(constant, Tensor) or constant.numel() == 1


def _is(constant: Any, number: Any) -> bool:
    return _is_scalar(constant) and _content(_as(constant, number)) == _content(constant)


class Constants:
    def __init__(self, values: list[Any], fed: dict[int, Any]) -> None:
        """`values` are on the host. `fed` has the dynamic scalars that met a tensor, by register."""
        self.values, self._fed = values, fed
        # For each constant that is a dynamic scalar, the registers that it might be.
        self.links: dict[int, list[int]] = {}
        # Those that stayed as they were, and so might be a number that did not change enough to show.
        self._doubts: dict[tuple[Any, int], int] = {}
        self._unchanged = list(fed)

    def learn(self, earlier: "Constants") -> str | None:
        """Link the constants that differ from those of an earlier trace, or say why that fails."""
        if self._fed.keys() != earlier._fed.keys() or len(self.values) != len(earlier.values):
            return "it uploads other values"
        self._unchanged = [
            register for register, value in self._fed.items() if same(value, earlier._fed[register])
        ]
        moved = [register for register in self._fed if register not in self._unchanged]
        for index, (old, new) in enumerate(zip(earlier.values, self.values, strict=True)):
            registers = [r for r in moved if _is(new, self._fed[r]) and _is(old, earlier._fed[r])]
            if _content(old) == _content(new):
                self._doubts |= {(_content(new), register): index for register in registers}
            elif registers:
                self.links[index] = registers
            else:
                values = f" from {float(old):.8g} to {float(new):.8g}" if _is_scalar(old) else ""
                return f"a Python value in its graph changed{values}"
        return None

    def linked(self, numbers: Sequence[Any]) -> list[Any]:
        """The present values of `links`."""
        made = [_as(self.values[index], numbers[registers[0]]) for index, registers in self.links.items()]
        is_known = (
            all(same(numbers[register], self._fed[register]) for register in self._unchanged)
            and all(_is(self.values[i], numbers[register]) for (_, register), i in self._doubts.items())
            and all(
                _is(v, numbers[r]) for v, rs in zip(made, self.links.values(), strict=True) for r in rs[1:]
            )
        )
        if not is_known:
            raise GuardFailure("a number in its arithmetic has begun to change")
        return made
