"""Tell libraries that ask whether a graph is being captured that it is, so that they do not read from it."""

import functools
import sys

from ddpx.runtime import xla
from ddpx.runtime.imports import when_imported

_TRANSFORMERS = "transformers.utils.import_utils"


def _tell_transformers() -> None:
    """Outside a capture, its models look at each attention mask to choose a shortcut."""
    utilities = vars(sys.modules[_TRANSFORMERS])
    if (is_capturing := utilities.get("is_cuda_stream_capturing")) is not None:
        utilities["is_cuda_stream_capturing"] = lambda: xla.in_compiled_step() or is_capturing()


@functools.cache
def install() -> None:
    when_imported(_TRANSFORMERS, _tell_transformers)
