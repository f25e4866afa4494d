name: posterior
draws: 1000  # in each chain
tune: 100
chains: 4
target_accept: 0.8
