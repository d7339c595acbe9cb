"""The eager back end: each step runs as plain PyTorch."""
