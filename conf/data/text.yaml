_target_: ddpx.recipes.text.PackedText
root: null
val: null
tokenizer: ${model.name}
sequence_length: 128
val_fraction: 0.05
batch_size: 4
num_workers: 0
