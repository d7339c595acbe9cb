"""What each rank of a job does."""
