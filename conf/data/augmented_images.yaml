# An image folder, with augmentation that suits fine-tuning.
_target_: ddpx.recipes.image_folder.ImageFolder
root: null
val: null
batch_size: 32
num_workers: 2
image_size: 224
min_crop: 0.5
flip: true
rand_augment: null
erasing: 0.0
mixup: 0.0
cutmix: 0.0
