"""The XLA back end, and all that knows of torch_xla. Importing this package loads nothing."""

__replay_scope__ = "trusted"
