"""Who this process is, how it meets the other ranks, and what it knows of them."""
