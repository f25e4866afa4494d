name: imbalanced
n: 1000
p: 10
prevalence: 0.03
exact: true  # exactly that share of events, not only on average
signal: 1.5  # the SD of the true log-odds
correlation: 0.0  # between every two columns
active: null  # how many slopes are not zero; null means all
