"""The process's random generators, in types that `weights_only=True` loads."""

import random
from typing import Any

import numpy as np
import torch

from ddpx.backend import Backend


def capture(backend: Backend) -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    return {
        "torch": torch.default_generator.get_state(),
        **backend.random_state(),
        "numpy": [kind, torch.from_numpy(np.asarray(keys, dtype=np.int64)), *rest],
        "python": random.getstate(),
    }


def restore(backend: Backend, state: dict[str, Any]) -> None:
    torch.default_generator.set_state(state["torch"])
    backend.set_random_state(state)
    kind, keys, *rest = state["numpy"]
    np.random.set_state((kind, keys.numpy().astype(np.uint32), *rest))
    version, words, spare = state["python"]
    random.setstate((version, tuple(map(int, words)), spare))
