"""Devices, process launch and every private torch_xla call."""
