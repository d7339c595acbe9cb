"""Operators that ddpx lowers itself, where torch_xla's are wrong, slow or missing."""
