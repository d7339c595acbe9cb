# @package _global_
# Fine-tune a pretrained image classifier on the class folders at data.root.
defaults:
  - override /model: pretrained_images
  - override /data: augmented_images
  - override /optimizer: adamw
  - override /scheduler: cosine

task:
  _target_: ddpx.recipes.classify.Classify
  label_smoothing: 0.1
  ema_decay: null
metric:
  name: val/accuracy
  mode: max
optimizer:
  lr: 3.0e-4
trainer:
  max_epochs: 10
  log_every_n_steps: 5
