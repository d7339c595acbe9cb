_target_: ddpx.recipes.models.small_resnet
width: 32
dropout: 0.2
