"""The job, its groups, and the collectives among them."""

__replay_scope__ = "trusted"
