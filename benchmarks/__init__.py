"""Side-by-side measurements of ddpx and its peers. Run them with `scripts/bench`."""
