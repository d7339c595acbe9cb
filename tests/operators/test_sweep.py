"""A seeded slice of `scripts/operators`, and proof that the sweep notices faults."""

import os
import random

import torch

from ddpx.backends.xla.ops.corrections import miscellany
from ddpx.backends.xla.runtime.overrides import Override
from tests.harness import run_ranks

SLICE = 40
ONCE_AT_FAULT = {
    "cpu": [
        *(
            (name, "complex64")
            for name in ("div.no_rounding_mode", "tanh", "abs", "istft", "cdouble", "einsum")
        ),
        *((name, "float32") for name in ("einsum", "roll", "linalg.slogdet", "as_strided_scatter", "normal")),
        ("unravel_index", "int64"),
        ("erfc", "uint8"),
        ("exp", "bool"),
    ],
    "tpu": [
        *((f"scatter_reduce.{how}", "float32") for how in ("prod", "amax", "amin")),
        *((f"nn.functional.interpolate.{mode}", "float32") for mode in ("nearest", "bilinear")),
        ("gather", "bfloat16"),
    ],
    "gpu": [],
}


def sweep_slices(_):
    from tests.operators import cases
    from tests.operators.sweep import sweep

    found = {}
    for device, known in ONCE_AT_FAULT.items():
        pairs = known + random.Random(device).sample(cases.pairs(), SLICE)
        found[device] = [(str(case), *vars(outcome).values()) for case, outcome in sweep(pairs, device, 2, 0)]

    aten = torch.ops.aten
    miscellany.OVERRIDES += (
        Override(aten.cos.default, "XLA", lambda x: os.abort()),
        Override(aten.tanh_backward.default, "XLA", lambda grad, out: grad * (1 - out * out) * 1.01),
        Override(aten.sinh.default, "XLA", lambda x: 1 / 0),
    )
    pairs = [(name, "float32") for name in ("cos", "tanh", "sinh", "exp")]
    found["sabotaged"] = {case.operator: outcome.verdict for case, outcome in sweep(pairs, "cpu", 1, 0)}
    return found


def test_no_operator_is_at_fault_and_a_fault_would_show():
    """One test, since its parts share a slow import."""
    (found,) = run_ranks(sweep_slices, 1, join=False, deadline=500)
    for device in ONCE_AT_FAULT:
        assert [each for each in found[device] if each[1] in ("raised", "wrong", "aborted")] == [], device
        assert sum(each[1] == "right" for each in found[device]) > SLICE / 2, device
    assert found["sabotaged"] == {"cos": "aborted", "tanh": "wrong", "sinh": "raised", "exp": "right"}
