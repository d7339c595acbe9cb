# Lightning's own eager DDP: gloo on CPU, NCCL on GPU.
name: ddp
bucket_cap_mb: 25
find_unused_parameters: false
timeout: 1800
