"""Compiled graphs kept for later runs. torch_xla's own cache writes executables that it cannot read back."""
