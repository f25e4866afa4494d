title: What an omitted predictor does to an odds ratio
question: >-
  x1 has a slope of 1. A second predictor is independent of it, so it is no confounder. Does leaving that predictor out
  change the slope of x1?
replicates: 500
test_rows: 2000
data: {name: equal_slopes, n: 2000, p: 1, coefficient: 1.0}
factors:
  omitted: [0, 0.5, 1, 1.5, 2, 3]
  observe_omitted: [false, true]
strategies:
  - {name: mle, interval: wald}
figures:
  - {title: "Does the slope of x1 change?", metric: first_slope, x: omitted, ideal: 1, theory: marginal_slope}
  - {title: "Do its intervals still hold 1?", metric: coverage, x: omitted, ideal: 0.95}
  - {title: "Are the risks still calibrated?", metric: calibration_slope, x: omitted, ideal: 1, tolerance: 0.05, y_range: [0.8, 1.2]}
