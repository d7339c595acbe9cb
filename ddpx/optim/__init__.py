"""Optimizer updates as functions of tensors, and their state."""

__replay_scope__ = "trusted"
