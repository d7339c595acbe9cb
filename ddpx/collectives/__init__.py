"""Collectives: one interface, two transports, and the job that they run in."""
