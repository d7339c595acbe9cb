"""Models, data modules and tasks: ordinary Lightning code that knows nothing of XLA."""
