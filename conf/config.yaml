# Every key and its default comes from fl_dp/config/schema.py; `fl-dp --cfg job` prints them.
defaults:
  - schema
  - dp: update_gaussian
  - data: mnist_5k
  - features: none
  - partition: iid
  - model: mlp
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  job:
    name: fl-dp
    chdir: false
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}-sweep
  # result.json holds the config. Hydra's copy would overwrite that of an earlier run.
  output_subdir: null
