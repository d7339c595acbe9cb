_target_: ddpx.recipes.image_folder.ImageFolder
root: null
val: null
batch_size: 128
num_workers: 8
image_size: 224
