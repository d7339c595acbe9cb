"""The XLA back end, and all that knows of torch_xla. Importing this package loads nothing."""
