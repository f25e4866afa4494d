name: capped
_target_: logitlab.strategies.descent.Capped
max_iter: 100
learning_rate: 0.5  # the step, over the largest curvature at the start
