"""The Lightning strategy and its plugins."""
