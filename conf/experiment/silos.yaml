# @package _global_
# A table that a few sites hold. Give it the data and, for an ε other than 8, a target.
defaults:
  - override /dp: dp_sgd
  - override /model: linear
  - override /partition: auto

rounds: 50
compare_sites: true
data:
  missing: impute
clients:
  per_round: all
train:
  # Most sites fit in one batch, so a round is one step on all of their rows.
  batch_size: 10000
  lr: 0.05
server:
  # Its steps follow neither the bound nor the scale of the loss, and rare categories get theirs.
  optimizer: adam
  lr: 0.05
  momentum: 0.5
  averaging: 0.9
dp:
  calibrate: per_client
  clipping_norm: 1.5
