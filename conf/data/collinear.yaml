name: collinear
n: 300
p: 10
prevalence: 0.3
exact: true  # exactly that share of events, not only on average
signal: 1.5  # the SD of the true log-odds
correlation: 0.99  # between every two columns
active: null  # how many slopes are not zero; null means all
