# @package _global_
# A small ResNet on Fashion-MNIST.
defaults:
  - override /model: small_resnet
  - override /data: fashion_mnist
  - override /optimizer: adamw
  - override /scheduler: cosine

task:
  _target_: ddpx.recipes.classify.Classify
  label_smoothing: 0.1
metric:
  name: val/accuracy
  mode: max
optimizer:
  lr: 0.004
  weight_decay: 0.05
trainer:
  max_epochs: 6
