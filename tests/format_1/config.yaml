format_version: 1
seed: 0
device: cpu
resume: null
checkpoint_every_n_steps: null
lr_batch_size: null
pure_steps: true
metric:
  name: val/accuracy
  mode: max
trainer:
  devices: 1
  num_nodes: 1
  precision: 32-true
  max_epochs: 15
  max_steps: 3
  accumulate_grad_batches: 1
  gradient_clip_val: null
  sync_batchnorm: false
  limit_train_batches: null
  limit_val_batches: 1
  limit_test_batches: null
  check_val_every_n_epoch: 1
  val_check_interval: null
  log_every_n_steps: 20
  enable_progress_bar: true
strategy:
  name: ddpx
  bucket_cap_mb: 25.0
  find_unused_parameters: false
  zero: false
  zero_group_size: null
  replay: true
  strict: false
  timeout: 1800.0
  skip_nonfinite: false
  cpu_kernels: true
  hlo_dir: null
  profile_dir: null
  cache_dir: null
  async_save: false
task:
  _target_: ddpx.recipes.classify.Classify
  label_smoothing: 0.1
model:
  _target_: ddpx.recipes.models.convnet
  width: 32
  dropout: 0.1
data:
  _target_: ddpx.recipes.arrays.Digits
  batch_size: 32
  num_workers: 0
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.005
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
scheduler:
  _target_: ddpx.recipes.schedules.cosine
  warmup: 0.1
  total_steps: null
logger: {}
callbacks: {}
