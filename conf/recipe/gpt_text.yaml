# @package _global_
# Fine-tune a Hugging Face causal language model on the text file data.root.
defaults:
  - override /model: causal_lm
  - override /data: text
  - override /optimizer: adamw
  - override /scheduler: cosine
  - override /strategy: zero

task:
  _target_: ddpx.recipes.causal_lm.CausalLM
export_at_end: true
metric:
  name: val/perplexity
  mode: min
optimizer:
  lr: 5.0e-5
trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
  log_every_n_steps: 5
