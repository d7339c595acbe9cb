_target_: ddpx.recipes.models.convnet
width: 32
dropout: 0.1
