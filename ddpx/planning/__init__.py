"""Trace a job's step as one rank of a slice that is not here, and compile it with that slice's compiler."""
