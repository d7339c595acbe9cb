_target_: torch.optim.SGD
lr: 0.1
momentum: 0.9
nesterov: false
weight_decay: 0.0
