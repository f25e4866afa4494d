# `settings`, `data/file` and the `default` of prior, eval and plan come from logitlab/config/schema.py.
# `logitlab --cfg job` prints them.
defaults:
  - settings
  - strategy: map
  - data: imbalanced
  - prior: default
  - eval: default
  - plan: default
  - tracking: mlflow
  - parallel: local
  - _self_
