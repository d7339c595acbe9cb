"""The layer over torch_xla's runtime and its plugins: reads, launches, custom calls and the compile cache."""
