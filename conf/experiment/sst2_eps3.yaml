# @package _global_
# Example-level ε=3 on SST-2's phrases. Give it data.path and data.test_path.
defaults:
  - override /data: file
  - override /model: huggingface
  - override /task: classification
  - override /dp: dp_sgd

# One round, as Adam's fresh start in a second would undo much of the first.
rounds: 1
model:
  pretrained: sentence-transformers/all-MiniLM-L6-v2
  dropout: false
finetune:
  lora:
    rank: 4
    targets: [query, value, dense]
data:
  text: sentence
  label: label
  max_length: 64
clients:
  count: 1
  per_round: 1
train:
  batch_size: 1024
  optimizer: adam
  lr: 0.007
  schedule: linear
server:
  lr: 1.0
  momentum: 0.0
dp:
  target_epsilon: 3
