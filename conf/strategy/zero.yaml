defaults:
  - ddpx
  - _self_

zero: true
