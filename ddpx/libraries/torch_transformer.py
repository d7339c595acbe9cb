"""torch's own `nn.Transformer`."""

import torch

from ddpx.patches import Changes, Span, patch


@patch(
    "`nn.Transformer`'s fast path, and its search for a causal mask",
    Span.STEP,
    "Both read a mask, which causes a graph break",
)
def without_shortcuts(changes: Changes) -> None:
    changes.set(
        torch.nn.modules.transformer,
        "_detect_is_causal_mask",
        lambda mask, is_causal=None, size=None: is_causal is True,
    )
    changes.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
