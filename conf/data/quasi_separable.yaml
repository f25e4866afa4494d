name: quasi_separable
n: 200
p: 4
prevalence: 0.35
signal: 1.0
flagged: 0.2  # the share of events with the last column set; no non-event has it
