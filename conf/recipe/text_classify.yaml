# @package _global_
# Fine-tune a pretrained encoder to classify the texts, or pairs of texts, at data.root.
defaults:
  - override /model: text_classifier
  - override /data: labelled_texts
  - override /optimizer: adamw
  - override /scheduler: cosine

task:
  _target_: ddpx.recipes.text_classify.TextClassify
metric:
  name: val/f1
  mode: max
optimizer:
  lr: 5.0e-5
trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
  log_every_n_steps: 5
