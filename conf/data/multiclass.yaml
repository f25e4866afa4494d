name: multiclass
n: 600
p: 4
classes: 3
prevalence: 0.2  # at x = 0, the share of the last class among it and the first
signal: 1.0
