# @package _global_
device: tpu
