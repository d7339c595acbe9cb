"""Checkpoint files: writing, finding and reading them."""
