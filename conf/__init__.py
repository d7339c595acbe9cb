"""The Hydra config groups of `python -m ddpx.train`."""
