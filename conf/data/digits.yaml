_target_: ddpx.recipes.arrays.Digits
batch_size: 32
num_workers: 0
