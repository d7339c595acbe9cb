# @package _global_
# torchvision's 90-epoch ResNet-50 recipe, with the rate scaled to the global batch and warmed up.
defaults:
  - override /model: resnet50
  - override /data: image_folder
  - override /optimizer: sgd
  - override /scheduler: step

task:
  _target_: ddpx.recipes.classify.Classify
  label_smoothing: 0.0
metric:
  name: val/accuracy
  mode: max
lr_batch_size: 256
optimizer:
  lr: 0.1
  weight_decay: 1.0e-4
trainer:
  precision: bf16-mixed
  max_epochs: 90

# Applied under device=auto on a host with no TPU. The command line still wins.
rehearsal:
  data:
    batch_size: 2
    num_workers: 0
  trainer:
    max_steps: 4
    limit_val_batches: 1
    log_every_n_steps: 1
