name: laplace
draws: 4000  # resampled from twice as many proposals
