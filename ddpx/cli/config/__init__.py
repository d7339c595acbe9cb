"""From arguments and recipe files to a checked config, and from that to objects."""
