title: Calibration as events become rare
question: >-
  What happens to the risks as the event rate falls from one half to one in two hundred, how much does more data help,
  and which way of fitting should be used?
replicates: 200
test_rows: 4000
intervals: false
data: {name: imbalanced, p: 5, signal: 1.0}
factors:
  prevalence: [0.5, 0.1, 0.03, 0.01, 0.005]
  n: [500, 1500, 5000]
strategies:
  - mle
  - map
  - {name: map, label: map with a shrunk intercept, prior: {intercept_sd: 1.0}}
  - adaptive
  - {name: posterior, draws: 500}
  - early_stopping
  - firth
  - flic
notes:
  - A data set with no event cannot be fitted, and early stopping needs two; those fits count as failed.
figures:
  - title: Are the risks too high or too low?
    metric: observed_expected
    x: prevalence
    statistic: median
    ideal: 1
    tolerance: 0.1
    even_x: true
    strategies: &usual [mle, map, adaptive, posterior, early_stopping, firth, flic]
  - {title: "Which gives the best risks?", metric: log_loss_above_best, x: prevalence, even_x: true, y_range: [0, 20], strategies: *usual}
  - {title: "How much does more data help?", metric: risk_mae, x: n, log_x: true, log_y: true, where: {prevalence: 0.01}, strategies: *usual}
  - {title: "Are the risks too extreme?", metric: calibration_slope, x: prevalence, statistic: median, ideal: 1, tolerance: 0.2, even_x: true, y_range: [0, 2], strategies: *usual}
  - {title: "What if the intercept is shrunk too, by a prior of SD 1?", metric: observed_expected, x: prevalence, statistic: median, ideal: 1, even_x: true, strategies: [map, map with a shrunk intercept]}
  - {title: "How often does the MLE exist?", metric: mle_exists, x: prevalence, even_x: true, strategies: [mle]}
