"""The masks of dropout. XLA:CPU's counter-based generator costs several times what NumPy's does."""

import numpy as np
import torch
from torch import Tensor

from ddpx.backends.xla.cpu_kernels.call import call
from ddpx.backends.xla.runtime.overrides import Override

aten = torch.ops.aten


def _run(seed: Tensor, probability: Tensor, mask: Tensor) -> None:
    words = np.random.SFC64(seed.tolist()).random_raw((mask.numel() + 1) // 2).view(np.uint32)
    np.less(words[: mask.numel()], round(probability.item() * 2**32), out=mask.view(-1).numpy())


def _bernoulli(x: Tensor, p: float, *, generator: torch.Generator | None = None) -> Tensor:
    if generator is not None or not 0 < p < 1 or x.numel() == 0:
        return NotImplemented
    # Seeded by XLA's generator, a mask is new at every replay and the same under recomputation.
    seed = torch.empty(2, dtype=torch.int64, device=x.device).random_(2**62)
    probability = torch.full((), p, dtype=torch.float32, device=x.device)
    return call(_run, [seed, probability], [(x.shape, torch.bool)])[0].to(x.dtype)


OVERRIDES = (Override(aten.bernoulli.p, "XLA", _bernoulli),)
