"""Collectives as nodes of a graph."""
