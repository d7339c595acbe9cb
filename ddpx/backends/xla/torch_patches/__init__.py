"""Make torch treat the XLA device as it treats its own."""
