# @package _global_
# A small conv net on scikit-learn's 8x8 digits.
defaults:
  - override /model: convnet
  - override /data: digits
  - override /optimizer: adamw
  - override /scheduler: cosine

task:
  _target_: ddpx.recipes.classify.Classify
  label_smoothing: 0.1
metric:
  name: val/accuracy
  mode: max
optimizer:
  lr: 0.005
trainer:
  max_epochs: 15
