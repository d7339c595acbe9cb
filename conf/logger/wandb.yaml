wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  save_dir: ${hydra:runtime.output_dir}
  project: ${oc.env:WANDB_PROJECT,ddpx}
  name: null
  offline: false
