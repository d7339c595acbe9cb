_target_: ddpx.recipes.arrays.FashionMNIST
root: null
batch_size: 64
num_workers: 0
