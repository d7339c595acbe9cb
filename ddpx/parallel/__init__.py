"""Data parallelism: buckets, the reducer and the sharding strategies."""

__replay_scope__ = "trusted"
