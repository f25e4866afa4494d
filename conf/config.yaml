defaults:
  - strategy: map
  - data: imbalanced
  - tracking: mlflow
  - parallel: local
  - _self_

task: fit  # fit, compare, predict, calibrate, report or ui
seed: 0
out: null  # a new folder under outputs/

prior:
  sd: 2.5  # or auto
  standardize: true
  intercept_sd: null

interval: auto  # auto, profile, wald or sandwich
correction: none  # none, weight, undersample, oversample or smote
smote_amount: exact  # or whole: each rare row seeds the same whole number of new ones
repair: false  # refit the intercept after a correction
population_prevalence: null  # for a case-control sample
multiclass: null  # softmax or ovr

eval:
  folds: 5  # 0 skips evaluation
  repeats: null  # 3, or 1 above 20,000 rows
  test_rows: 100000  # the fresh sample that scores a fit to synthetic data

# task=compare
strategies: null
corrections: null

model: null  # task=predict: a model.json

experiment: null  # a name in experiments/, or a YAML file
replicates: null
study: null  # task=report: a study's folder, to rebuild its report

port: 5000  # task=ui
