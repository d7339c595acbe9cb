"""Optimizer updates as functions of tensors, and their state."""
