"""Data as a stream of rows: finding and reading files, reading rows as text, and dealing out batches."""
