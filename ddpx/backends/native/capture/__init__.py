"""Records the operators of a real step, and runs them again: as they are, compiled, or as CUDA graphs."""

__replay_scope__ = "trusted"
