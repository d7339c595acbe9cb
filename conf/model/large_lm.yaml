_target_: ddpx.recipes.large_lm.language_model
_partial_: true
name: llama-8b
layers: null
