name: confounded
n: 1000
p: 15
intercept: -1.0
coefficient: 0.5  # of x1, an exposure that is 0 or 1
signal: 1.0  # the SD of the log-odds from the other columns, which share one slope
confounding: 1.0  # how far one SD of those raises the log-odds of being exposed
