# @package _global_
# One batch of training and of each evaluation. Nothing is logged or saved.
trainer:
  fast_dev_run: true
