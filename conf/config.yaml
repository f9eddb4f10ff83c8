# Every key and its default comes from fl_dp/base/config/schema.py; `fl-dp --cfg job` prints them.
defaults:
  - schema
  - dp: update_gaussian
  - data: mnist_5k
  - features: none
  - partition: iid
  - model: mlp
  - task: auto
  - algorithm: fedavg
  - noise: auto
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  job:
    name: fl-dp
    chdir: false
  callbacks:
    run:
      _target_: fl_dp.cli.app.RunStart
    sweep:
      _target_: fl_dp.cli.sweeps.SweepStart
  help:
    template: |
      fl-dp simulates differentially private federated learning.

        fl-dp [KEY=VALUE ...]          one run
        fl-dp -m KEY=A,B ...           a sweep
        fl-dp epsilon [KEY=VALUE ...]  what that run would cost in privacy
        fl-dp describe [KEY=VALUE ...] a table's counts, means and curves, under one ε
        fl-dp study [KEY=VALUE ...]    the score against ε for each setting, with baselines
        fl-dp tune [KEY=VALUE ...]     search for the clipping norm and the rates
        fl-dp report DIR ...           tables and plots for finished runs
        fl-dp audit [KEY=VALUE ...]    an empirical test of the claimed ε
        fl-dp audit --run RUN          which members a finished run's model gives away
        fl-dp schema FILE              draft a table's public ranges and categories
        fl-dp predict RUN FILE         apply a run's model to new examples
        fl-dp statement RUN ...        the guarantee, on one page for an ethics board
        fl-dp export RUN DIR [--onnx]  what may be handed to outsiders
        fl-dp server FOLDER            connect a consortium's sites
        fl-dp node POLICY              serve a site's data, within its policy
        fl-dp submit [KEY=VALUE ...]   sign a run, or `describe`, and ask those sites
        fl-dp ledger PATH [--json]     what a node has spent and refused, and who asked
        fl-dp policy PATH              check a node's policy and data

      Each takes --config-dir DIR, a folder with your own presets and group choices.

      == Configuration groups ==
      Compose your configuration from those groups (group=option)

      $APP_CONFIG_GROUPS
      == Config ==
      Override anything in the config (foo.bar=value)

      $CONFIG
      Use --hydra-help for Hydra's own flags (https://hydra.cc).
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}-sweep
  # result.json holds the config. Hydra's copy would overwrite that of an earlier run.
  output_subdir: null
