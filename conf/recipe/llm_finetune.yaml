# @package _global_
# Fine-tune a pretrained causal language model, whole or with LoRA, on the text or the chats at data.root.
defaults:
  - override /model: pretrained_lm
  - override /data: documents
  - override /optimizer: adamw
  - override /scheduler: cosine

task:
  _target_: ddpx.recipes.finetune.FineTune
metric:
  name: val/loss
  mode: min
optimizer:
  lr: 1.0e-4
  weight_decay: 0.0
trainer:
  gradient_clip_val: 1.0
  log_every_n_steps: 5
