name: early_stopping
_target_: logitlab.strategies.descent.EarlyStopping
max_iter: 5000
learning_rate: 0.5  # the step, over the largest curvature at the start
patience: 25
min_improvement: 1.0e-4  # as a share of the starting validation loss
validation_fraction: 0.2  # rounded to one part in k
