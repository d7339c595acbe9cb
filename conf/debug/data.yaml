# @package _global_
# Print a few rows as the model sees them, and train nothing.
show_rows: 5
