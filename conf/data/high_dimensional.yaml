name: high_dimensional
n: 100
p: 150
prevalence: 0.4
exact: true  # exactly that share of events, not only on average
signal: 3.0  # the SD of the true log-odds
correlation: 0.0  # between every two columns
active: 8  # how many slopes are not zero; null means all
