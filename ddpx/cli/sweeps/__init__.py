"""What the jobs of a sweep share: the devices, and the table of results."""
