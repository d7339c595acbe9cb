"""Traces a step into one XLA graph, and launches that graph again for `ddpx.capture`."""
