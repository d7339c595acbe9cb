defaults:
  - _self_
  - model: null
  - data: null
  - optimizer: null
  - scheduler: null
  - strategy: ddpx
  - device: auto
  - logger: csv
  - recipe: digits
  - debug: null
  - override hydra/job_logging: none

format_version: 1
seed: 0
run_dir: null
storage_options: {}
resume: null
init_from: null
freeze: null
keep_best: true
whole_checkpoints: false
export_at_end: false
peak_flops: null
checkpoint_every_n_steps: null
lr_batch_size: null
callbacks: {}

metric:
  name: null
  mode: min

trainer:
  devices: auto
  num_nodes: auto
  precision: 32-true
  max_epochs: 1
  max_steps: -1
  accumulate_grad_batches: 1
  gradient_clip_val: null
  sync_batchnorm: false
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  check_val_every_n_epoch: 1
  val_check_interval: null
  log_every_n_steps: 20
  enable_progress_bar: true

hydra:
  run:
    dir: ${local_folder:${run_dir}}
  sweep:
    dir: multirun/${run_name:}
  callbacks:
    run:
      _target_: ddpx.cli.command.RunStart
    sweep:
      _target_: ddpx.cli.sweeps.sweep.SweepStart
  help:
    template: |
      Train a recipe: python -m ddpx.train [recipe=NAME | recipe=FILE.yaml] [GROUP=OPTION] [KEY=VALUE]
      Sweep:          python -m ddpx.train -m optimizer.lr=0.01,0.001
      Hydra's flags:  --hydra-help

      == Groups ==
      $APP_CONFIG_GROUPS
      == Keys, with the groups chosen ==
      $CONFIG
