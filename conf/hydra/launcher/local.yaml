# A sweep's jobs side by side on this host, through submitit. On accelerators, each waits for free ones.
defaults:
  - submitit_local

tasks_per_node: 1
# 30 days, since a job's wait counts.
timeout_min: 43200
