# @package _global_
# The same batch, 100 times. A loss that does not fall towards zero shows a fault.
trainer:
  overfit_batches: 1
  max_epochs: 100
  check_val_every_n_epoch: 100
  log_every_n_steps: 1
  enable_checkpointing: false
