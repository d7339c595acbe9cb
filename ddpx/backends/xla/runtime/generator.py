"""Make the device's random numbers follow torch's generator, as a CPU's own do.

`torch.manual_seed` seeds the device too, and the tensor from `torch.get_rng_state` carries the device's place
in its stream, so `set_rng_state` and `fork_rng` go back to it.
"""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ddpx import trace
from ddpx.backends.xla.runtime import lazy
from ddpx.backends.xla.runtime.reads import XlaTrace
from ddpx.patches import Changes, Span, patch

__replay_scope__ = "inherited"

# Two doubles in the state of torch's CPU generator, which it writes as 0 and never reads.
_SPARE_OFFSETS = 5016, 5032
_ABSENT, _UNSEEDED = 0, 1
_MOST_DRAWS = 100_000


class State(NamedTuple):
    seed: int
    # The seed from which this stream began, if the user chose it.
    origin: int


_origin = _UNSEEDED


def state() -> State:
    return State(lazy.seed(), _origin)


def restore(saved: State) -> None:
    global _origin
    _origin, step = saved.origin, trace.current()
    if not isinstance(step, XlaTrace):
        return lazy.set_seed(saved.seed)
    # Activation checkpointing goes back to an earlier draw. In a replay that has another seed too.
    tensor, seeds = start_at(saved.seed), itertools.islice(_seeds_from(step.seed), _MOST_DRAWS)
    if (count := next((i for i, seed in enumerate(seeds) if seed == saved.seed), None)) is None:
        return trace.prevent_replay("seeds torch. Do that outside the step")
    return step.seeds.append((tensor, count))


def start_at(seed: int) -> torch.Tensor:
    """Return the input from which the graph draws its next numbers."""
    lazy.set_seed(seed)
    return lazy.bare(lazy.seed_tensor())


def _seeds_from(seed: int) -> Iterator[int]:
    """torch_xla's, one for each draw."""
    while True:
        yield seed
        seed = (2531011 + 214013 * seed) % 2**64


def seed_after(seed: int, draws: int) -> torch.Tensor:
    """The value of the input that `start_at` would make there."""
    later = next(itertools.islice(_seeds_from(seed), draws, None))
    return torch.tensor(later - 2**64 * (later >= 2**63), device="cpu")


def users_origin() -> int | None:
    """Where the present stream began, if the user has seeded it since `forget_seeding`."""
    return None if _origin == _UNSEEDED else _origin


def forget_seeding() -> None:
    global _origin
    _origin = _UNSEEDED


def _begin_at(seed: int) -> None:
    origin = seed if seed > _UNSEEDED else 2**64 - 1 - seed  # The two least values are marks.
    restore(State(seed, _UNSEEDED if users_origin() is None else origin))


@contextlib.contextmanager
def stream_of_a_step() -> Iterator[int]:
    """Yield the step's seed. The next follows from it, not from the draws, which a replay does not count."""
    _begin_at(seed := lazy.seed())
    try:
        yield seed
    finally:
        _begin_at(((users_origin() or seed) * 6364136223846793005 + 1442695040888963407) % 2**64)


def _stream_of(key: bytes) -> State:
    seed = max(int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()), _UNSEEDED + 1)
    return State(seed, seed)


def _seeded_by(seed: int) -> State:
    return _stream_of((seed % 2**64).to_bytes(8))


@patch("`manual_seed`, `get_rng_state` and `set_rng_state`", Span.RUN, "They would not reach the XLA device")
def following_torch(changes: Changes, rank: int) -> None:
    lazy.set_seed(torch.initial_seed() + rank)
    random, owner = torch.random, os.getpid()  # A loader's forked workers must not touch the device.
    get_state, set_state, seed_other_devices = (
        random.get_rng_state,
        random.set_rng_state,
        random._seed_custom_device,
    )

    def seed_devices(seed: int) -> None:
        seed_other_devices(seed)
        if os.getpid() == owner:
            restore(_seeded_by(seed))

    @functools.wraps(get_state)
    def get_rng_state() -> torch.Tensor:
        whole = get_state()
        if os.getpid() == owner:
            for offset, value in zip(_SPARE_OFFSETS, state(), strict=True):
                ctypes.c_uint64.from_address(whole.data_ptr() + offset).value = value
        return whole

    @functools.wraps(set_state)
    def set_rng_state(new_state: torch.Tensor) -> None:
        set_state(new_state)
        if os.getpid() == owner:
            content = ctypes.string_at(new_state.data_ptr(), len(new_state))
            saved = State(*(ctypes.c_uint64.from_buffer_copy(content, at).value for at in _SPARE_OFFSETS))
            restore(_stream_of(content) if saved.origin == _ABSENT else saved)

    # `manual_seed` and `seed` both call it, under whichever name they were imported.
    changes.set(random, "_seed_custom_device", seed_devices)
    for module in (torch, random):
        changes.set(module, "get_rng_state", get_rng_state)
        changes.set(module, "set_rng_state", set_rng_state)
