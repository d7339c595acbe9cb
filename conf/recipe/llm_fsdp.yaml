# @package _global_
# Train a model of Llama-3-8B's shape, fully sharded, on the text file data.root. Without one, on random tokens.
defaults:
  - override /model: large_lm
  - override /data: text
  - override /optimizer: adamw
  - override /scheduler: cosine
  - override /strategy: fsdp

task:
  _target_: ddpx.recipes.large_lm.LargeCausalLM
  free_gradients: true
metric:
  name: val/perplexity
  mode: min
strategy:
  activation_checkpointing: true
data:
  _target_: ddpx.recipes.large_lm.TextOrNoise
  sequence_length: 2049
  batch_size: 1
optimizer:
  lr: 3.0e-4
trainer:
  precision: bf16-mixed
  gradient_clip_val: 1.0
  log_every_n_steps: 5

# Applied under device=auto on a host with no TPU. The command line still wins.
rehearsal:
  model:
    name: llama-tiny
  data:
    sequence_length: 33
    batch_size: 2
  trainer:
    max_steps: 6
    limit_val_batches: 1
    log_every_n_steps: 1
