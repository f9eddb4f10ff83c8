# @package _global_
# Example-level ε=3: the linear model on scattering features of Tramèr and Boneh (2021).
defaults:
  - override /dp: dp_sgd
  - override /data: fashion_mnist
  - override /features: scattering
  - override /model: linear

engine: batched
rounds: 4
data:
  normalize: false
clients:
  count: 1
  per_round: 1
train:
  epochs: 10
  batch_size: 8192
  lr: 16
  momentum: 0.9
server:
  lr: 1
  momentum: 0
dp:
  clipping_norm: 0.1
  delta: 1e-5
  target_epsilon: 3
