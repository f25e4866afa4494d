title: One row at growing leverage
question: A single row is added further and further out, with the wrong label or the right one. How far does it move the slope?
replicates: 500
test_rows: 2000
intervals: false
data: {name: equal_slopes, n: 100, p: 1, coefficient: 2.0}
factors:
  outlier: [1, 2, 5, 10, 20, 50]
  outlier_label: [wrong, right]
strategies: [mle, map, adaptive, firth]
notes:
  - The other 100 rows have x1 from N(0, 1) and a true slope of 2.
  - adaptive fits a curve, so it has no one slope to show.
figures:
  - {title: "How far does it move the slope?", metric: first_slope, x: outlier, statistic: median, ideal: 2, log_x: true, strategies: [mle, map, firth]}
  - {title: "And with the right label?", metric: first_slope, x: outlier, statistic: median, log_x: true, where: {outlier_label: right}, strategies: [mle, map, firth]}
  - {title: "What does it cost the risks?", metric: log_loss, x: outlier, log_x: true}
