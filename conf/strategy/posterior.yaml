name: posterior
_target_: logitlab.strategies.posterior.Strategy
draws: 1000  # in each chain
tune: 100
chains: 4
target_accept: 0.8
sampler: auto  # pymc or compiled; auto is PyMC for the fit that is reported, and compiled for refits
