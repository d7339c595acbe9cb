"""The job, its groups, and the collectives among them."""
