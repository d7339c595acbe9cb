# Over 90 epochs: 5 of warm-up, then a tenth of the rate every 30.
_target_: ddpx.recipes.schedules.step
warmup: 0.0556
stages: 3
gamma: 0.1
total_steps: null
