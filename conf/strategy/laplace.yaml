name: laplace
_target_: logitlab.strategies.laplace.Strategy
draws: 4000  # resampled from twice as many proposals
