_target_: ddpx.recipes.causal_lm.pretrained
name: distilbert/distilgpt2
