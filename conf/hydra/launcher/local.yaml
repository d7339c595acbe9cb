# All of a sweep's jobs at once on this host, through submitit.
defaults:
  - submitit_local

tasks_per_node: 1
timeout_min: 720
