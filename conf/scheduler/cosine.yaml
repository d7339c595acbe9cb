_target_: ddpx.recipes.schedules.cosine
warmup: 0.1
total_steps: null
