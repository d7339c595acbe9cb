"""The two files that `python -m ddpx.check --export` copies beside the graphs. Neither imports ddpx."""
