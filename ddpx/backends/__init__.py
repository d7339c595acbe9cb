"""The back ends, which implement `ddpx.backend`, and the choice among them."""
