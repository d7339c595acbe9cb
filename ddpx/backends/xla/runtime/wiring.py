"""Make a graph's hash depend on which input goes where.

torch_xla hashes an input by its shape alone. So `a / b / b` has the hash of `a / b / a`, and would run that
one's executable. Each hash is finished just after `RunPostOrder`, so the wiring is added on the way in.
"""

import ctypes
import functools
import itertools
from ctypes import c_size_t, c_void_p
from typing import Any

import numpy as np
import torch_xla

from ddpx.backends.xla.runtime import symbols
from ddpx.backends.xla.runtime.machine_code import LIBTORCH, call, code, jump, redirect
from ddpx.patches import Changes

_RUN_POST_ORDER = (
    "_ZN5torch4lazy17LazyGraphExecutor12RunPostOrder"
    "ERKSt6vectorINS0_5ValueESaIS3_EEPNS1_20SyncTensorCollectionE"
)
_COMPUTE_POST_ORDER = "_ZN5torch4lazy4Util16ComputePostOrderEN3c108ArrayRefIPKNS0_4NodeEEE"
# In words of 8 bytes, from torch 2.9.0's headers: the sizes of a `Value` and an `Output`, which start with
# their node, and the offsets of `Node::operands_as_outputs_` and `SyncTensorCollection::hash`.
_VALUE, _OUTPUT, _OPERANDS, _HASH = 3, 2, 18, 4


class _Vector(ctypes.Structure):
    _fields_ = (("start", c_size_t), ("end", c_size_t), ("capacity", c_size_t))

    def words(self) -> np.ndarray:
        return np.frombuffer(ctypes.string_at(self.start, self.end - self.start), np.int64)


def _words_at(addresses: np.ndarray) -> np.ndarray:
    if not len(addresses):
        return addresses
    low, high = int(addresses.min()), int(addresses.max())
    memory = np.frombuffer(memoryview((ctypes.c_char * 8).from_address(low)), np.int64)
    return np.lib.stride_tricks.as_strided(memory, ((high - low) // 8 + 1,), (8,))[(addresses - low) // 8]


class _Wiring:
    def __init__(self) -> None:
        self._post_order, self._free = (
            ctypes.PyDLL(LIBTORCH)[_COMPUTE_POST_ORDER],
            ctypes.PyDLL(LIBTORCH)._ZdlPv,
        )
        self._post_order.restype, self._post_order.argtypes = _Vector, (c_void_p, c_size_t)
        self._free.restype, self._free.argtypes = None, (c_void_p,)
        # An object points past the two words that start its class's table.
        self._input_class = symbols.address_of("_ZTVN9torch_xla10DeviceDataE") + 16

    def _nodes(self, roots: np.ndarray) -> np.ndarray:
        order = self._post_order(roots.ctypes.data, len(roots))
        nodes = order.words()
        self._free(order.start)
        return nodes

    def of(self, roots: np.ndarray) -> int:
        """Each node's number follows from its operands', so it does not matter which nodes are shared."""
        nodes = self._nodes(roots)
        starts = _words_at(nodes + 8 * _OPERANDS)
        counts = (_words_at(nodes + 8 * _OPERANDS + 8) - starts) // (8 * _OUTPUT)
        within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        operands = iter(_words_at(np.repeat(starts, counts) + 8 * _OUTPUT * within).tolist())
        inputs = nodes[_words_at(nodes) == self._input_class].tolist()
        numbers = dict.fromkeys(nodes[counts == 0].tolist(), 0) | dict(zip(inputs, itertools.count(1)))
        found = map(numbers.__getitem__, operands)
        for node, count in zip(nodes[counts > 0].tolist(), counts[counts > 0].tolist(), strict=True):
            numbers[node] = hash(tuple(itertools.islice(found, count)))
        return hash(tuple(map(numbers.__getitem__, roots.tolist())))

    def add_to_hash(self, values: int, collection: int) -> None:
        if len(roots := _Vector.from_address(values).words()[::_VALUE].copy()):
            ctypes.c_int64.from_address(collection + 8 * _HASH).value ^= self.of(roots)


@functools.cache
def _callback() -> Any:
    callback = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(_Wiring().add_to_hash)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # It must outlast Python's modules.
    return callback


def add_to_hashes(changes: Changes) -> None:
    """The function is entered by a jump, since a C++ exception could not pass through this code."""
    instructions = [
        code("57 56 52 51 50"),  # push rdi, rsi, rdx, rcx, and rax to align the stack
        code("48 89 d7 48 89 ce"),  # mov rdi, rdx; mov rsi, rcx
        call(_callback()),
        code("58 59 5a 5e 5f"),  # pop rax, rcx, rdx, rsi, rdi
        jump(ctypes.CDLL(LIBTORCH)[_RUN_POST_ORDER]),
    ]
    redirect(changes, torch_xla._XLAC.__file__, _RUN_POST_ORDER, b"".join(instructions))
