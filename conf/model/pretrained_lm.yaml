_target_: ddpx.recipes.finetune.pretrained_lm
_partial_: true
name: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: null
lora_alpha: null
lora_dropout: 0.0
lora_targets: null
