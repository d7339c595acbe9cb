"""Count the arithmetic of a graph's products and convolutions, which is what MFU is made of."""

import math
import re

_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = (.*?) ([\w-]+)\((.*)", re.MULTILINE)


def _numbers(pattern: str, text: str) -> list[int]:
    found = re.search(pattern, text)
    return [int(each) for each in re.findall(r"\d+", found[1])] if found else []


def _of_computation(body: str, counted: dict[str, float]) -> float:
    shapes: dict[str, list[int]] = {}
    total = 0.0
    for name, shape, opcode, rest in _INSTRUCTION.findall(body):
        result = shapes[name] = _numbers(r"\[([\d,]*)]", shape)
        if opcode in ("dot", "convolution"):
            left, right = (shapes[each] for each in re.findall(r"%([\w.-]+)", rest)[:2])
        if opcode == "dot":
            summed = math.prod(left[dim] for dim in _numbers(r"lhs_contracting_dims=\{(.*?)}", rest))
            total += 2 * math.prod(result) * summed
        elif opcode == "convolution":
            outputs = right[re.findall(r"dim_labels=\w+?_(\w+)->", rest)[0].index("o")]
            # A strided convolution's gradient runs over a map that is mostly zeros.
            spread = math.prod(_numbers(r"lhs_dilate=([\dx]+)", rest))
            total += 2 * math.prod(result) * math.prod(right) / outputs / spread
        elif opcode == "custom-call":  # A CPU kernel says so in its name.
            total += sum(_numbers(r"flops=(\d+)", rest))
        elif opcode == "call":
            total += counted[re.findall(r"to_apply=%?([\w.-]+)", rest)[0]]
    return total


def count(hlo: str) -> float:
    """Each computation is printed before its callers, and the entry last."""
    counted: dict[str, float] = {}
    for name, body in _COMPUTATION.findall(hlo):
        counted[name] = _of_computation(body, counted)
    return next(reversed(counted.values()), 0.0)
