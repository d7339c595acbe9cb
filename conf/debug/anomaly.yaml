# @package _global_
# Plain PyTorch in one process, which stops at the operator that makes a NaN. A debugger works too.
strategy:
  backend: eager
trainer:
  devices: 1
  detect_anomaly: true
