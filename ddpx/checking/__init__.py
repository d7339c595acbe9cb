"""The checks behind `python -m ddpx.check`."""
