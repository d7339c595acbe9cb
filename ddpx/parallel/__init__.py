"""Data parallelism: buckets, the layouts, and when gradients are averaged."""

__replay_scope__ = "trusted"
