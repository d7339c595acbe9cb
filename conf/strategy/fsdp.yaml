defaults:
  - ddpx
  - _self_

fsdp: true
