format_version: 1
seed: 0
device: cpu
resume: auto
checkpoint_every_n_steps: null
lr_batch_size: null
pure_steps: false
metric:
  name: val/loss
  mode: max
trainer:
  devices: 1
  num_nodes: 1
  precision: 32-true
  max_epochs: -1
  max_steps: 8
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  sync_batchnorm: false
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  check_val_every_n_epoch: 1
  val_check_interval: null
  log_every_n_steps: 5
  enable_progress_bar: true
strategy:
  name: ddpx
  backend: eager
  bucket_cap_mb: 25.0
  find_unused_parameters: false
  zero: false
  zero_group_size: null
  replay: false
  strict: false
  timeout: 1800.0
  skip_nonfinite: false
  cpu_kernels: true
  hlo_dir: null
  profile_dir: null
  cache_dir: null
  async_save: false
  pad_to_buckets: false
  fsdp: false
  fsdp_group_size: null
  fsdp_blocks: null
  activation_checkpointing: false
  single_file: false
task:
  _target_: ddpx.recipes.finetune.FineTune
model:
  _target_: ddpx.recipes.finetune.pretrained_lm
  _partial_: true
  name: base
  lora_rank: 2
  lora_alpha: 2.0
  lora_dropout: 0.0
  lora_targets:
  - q_proj
  - lm_head
data:
  _target_: ddpx.recipes.documents.Documents
  root: /tmp/sample/chats.jsonl
  val: null
  dataset: null
  subset: null
  val_fraction: 0.2
  tokenizer: base
  chat_template: null
  text_column: text
  sequence_length: 48
  batch_size: 1
  num_workers: 0
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.05
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
scheduler:
  _target_: ddpx.recipes.schedules.constant
  warmup: 0.0
  total_steps: null
logger: {}
callbacks: {}
run_dir: /tmp/sample/run
init_from: null
freeze: null
keep_best: true
peak_flops: null
