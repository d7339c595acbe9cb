# One task a job: ddpx starts the job's replicas itself. Add the partition and the GPUs of your cluster.
defaults:
  - submitit_slurm

tasks_per_node: 1
cpus_per_task: 8
timeout_min: 720
