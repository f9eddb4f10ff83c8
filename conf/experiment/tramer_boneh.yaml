# @package _global_
# Example-level ε=3: the end-to-end CNN of Tramèr and Boneh (2021).
defaults:
  - override /dp: dp_sgd
  - override /data: fashion_mnist
  - override /model: cnn

engine: batched
rounds: 10
data:
  normalize: false
clients:
  count: 1
  per_round: 1
train:
  epochs: 4
  batch_size: 2048
  lr: 4
  momentum: 0.9
server:
  lr: 1
  momentum: 0
  averaging: 0.5
dp:
  clipping_norm: 0.1
  delta: 1e-5
  target_epsilon: 3
