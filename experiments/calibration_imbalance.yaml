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
  - {name: map, label: map_shrunk_intercept, prior: {intercept_sd: 1.0}}
  - adaptive
  - {name: posterior, draws: 500}
  - early_stopping
  - firth
  - flic
notes:
  - map_shrunk_intercept is map with a prior of SD 1 on the intercept too.
  - A data set with no event cannot be fitted, and early stopping needs two; those fits count as failed.
figures:
  - {title: "Are the risks too high or too low?", metric: observed_expected, x: prevalence, statistic: median, ideal: 1, tolerance: 0.1, even_x: true}
  - {title: "How much does more data help?", metric: risk_mae, x: n, log_x: true, log_y: true, where: {prevalence: 0.01}}
  - {title: "Are the risks too extreme?", metric: calibration_slope, x: prevalence, statistic: median, ideal: 1, tolerance: 0.2, even_x: true, y_range: [0, 2]}
  - {title: "How often does the MLE exist?", metric: mle_exists, x: prevalence, even_x: true, strategies: [mle]}
