"""Data parallelism: buckets, the layouts, and when gradients are averaged."""
