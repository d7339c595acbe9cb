"""Follow a step's Python, instruction by instruction, and account for all that it reads and does."""
