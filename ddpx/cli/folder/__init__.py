"""A run's folder: its files, who may write there, and which checkpoint to resume from."""
