"""Hugging Face transformers."""

import sys

from ddpx.patches import Changes, Span, patch


@patch(
    "transformers is told of a capture",
    Span.STEP,
    "Its models would read each attention mask to choose a shortcut, which cuts the graph",
)
def capturing(changes: Changes) -> None:
    utilities = sys.modules.get("transformers.utils.import_utils")
    if utilities is not None and "is_cuda_stream_capturing" in vars(utilities):
        changes.set(utilities, "is_cuda_stream_capturing", lambda: True)
