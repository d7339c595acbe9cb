"""Start from weights, store what training changed, and export. See docs/reference/weights.md."""

from ddpx.weights.changes import store_changes
from ddpx.weights.exporting import export
from ddpx.weights.starting import freeze, load

__all__ = ["export", "freeze", "load", "store_changes"]
