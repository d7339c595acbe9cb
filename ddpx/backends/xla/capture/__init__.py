"""Tracing a step, replaying it, and saying why it compiled."""
