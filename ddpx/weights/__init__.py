"""Start from weights, store what training changed, and export. docs/fine-tuning.md describes these calls."""

from ddpx.weights.changes import store_changes
from ddpx.weights.exporting import export
from ddpx.weights.starting import freeze, load

__all__ = ["export", "freeze", "load", "store_changes"]
