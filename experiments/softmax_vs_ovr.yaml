title: Softmax against one-versus-rest
question: When the truth is a softmax over four classes, how well calibrated are separate binary fits, renormalised?
replicates: 300
test_rows: 3000
intervals: false
data: {name: multiclass, p: 4, classes: 4}
factors:
  n: [150, 500, 1500, 5000]
  signal: [0.7, 2.0]
strategies:
  - {name: map, label: softmax, multiclass: softmax}
  - {name: map, label: one_vs_rest, multiclass: ovr}
notes:
  - Both use the default prior. Calibration figures are means over the classes, each against the rest.
figures:
  - {title: "How far are the risks from the observed rates?", metric: ece, x: n, ideal: 0, log_x: true, log_y: true}
  - {title: "Are the risks too extreme?", metric: calibration_slope, x: n, statistic: median, ideal: 1, log_x: true}
  - {title: "How far are they from the true risks?", metric: risk_rmse, x: n, log_x: true, log_y: true}
