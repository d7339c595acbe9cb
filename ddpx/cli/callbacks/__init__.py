"""The callbacks and loggers that the command line gives a Trainer."""
