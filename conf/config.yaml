defaults:
  - strategy: map
  - data: imbalanced
  - prior: default
  - eval: default
  - plan: default
  - tracking: mlflow
  - parallel: local
  - _self_

task: fit  # fit, compare, predict, calibrate, plan, report or ui
seed: 0
out: null  # a new folder under outputs/

interval: auto  # auto, profile, wald or sandwich
correction: none  # none, weight, undersample, oversample or smote
smote_amount: exact  # or whole: each rare row seeds the same whole number of new ones
repair: false  # refit the intercept after a correction
population_prevalence: null  # for a case-control sample
multiclass: null  # softmax or ovr

# task=compare
strategies: null
corrections: null

model: null  # task=predict or calibrate: a model.json
update: null  # task=calibrate: intercept or slope, to write a recalibrated model

experiment: null  # a name in experiments/, or a YAML file
replicates: null
study: null  # task=report: a study's folder, to rebuild its report

port: 5000  # task=ui
