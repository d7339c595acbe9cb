# @package _global_
device: gpu
