"""Data parallelism: buckets, gradient reduction, ZeRO and synchronized batch norm."""
