"""Activation checkpointing that runs a block's Python once, and later repeats only its torch calls."""
