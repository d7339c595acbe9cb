_target_: ddpx.recipes.schedules.constant
warmup: 0.0
total_steps: null
