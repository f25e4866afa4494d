title: Ridge, lasso and the MLE on ill-conditioned designs
question: As the predictors become near-copies of one another, what happens to the slopes, and what to the predictions?
replicates: 300
test_rows: 4000
intervals: false
data: {name: collinear, p: 10}
factors:
  correlation: [0, 0.5, 0.9, 0.99, 0.999]
  n: [150, 600]
strategies: [mle, map, map_tuned, adaptive, lasso]
notes:
  - map_tuned is ridge with a tuned penalty; map learns its prior from the data.
figures:
  - {title: "What happens to the slopes?", metric: rmse, x: correlation, ideal: 0, log_y: true, even_x: true}
  - {title: "What happens to the risks?", metric: risk_rmse, x: correlation, even_x: true}
  - {title: "Are the risks too extreme?", metric: calibration_slope, x: correlation, statistic: median, ideal: 1, tolerance: 0.1, even_x: true}
