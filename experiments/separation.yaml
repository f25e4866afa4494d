title: Separation, and what an iteration cap hides
question: >-
  When no finite MLE exists, a capped solver still prints a number. What is that number, and how do a penalty, a prior
  and early stopping respond instead?
replicates: 50
test_rows: 4000
intervals: false
recommend: false
data: {n: 100, p: 3, prevalence: 0.4}
factors:
  data: [separable, quasi_separable]
  strategy.max_iter: [10, 100, 1000, 10000, 100000]
lookup:
  columns: [data, margin]
  rows: [[separable, 0.4], [quasi_separable, null]]
strategies:
  - mle
  - capped
  - early_stopping
  - map
  - adaptive
  - {name: posterior, draws: 500}
  - firth
notes:
  - Every cap sees the same data sets. The cap binds only capped and early_stopping, so the other lines are level.
  - The MLE's slope is infinite, and its predictions come from the last iterate.
figures:
  - {title: "What does a capped solver print?", metric: largest_slope, x: strategy.max_iter, statistic: median, log_x: true, log_growth: capped, strategies: [mle, capped, early_stopping, map, posterior, firth]}
  - {title: "What do the others give?", metric: largest_slope, x: data, statistic: median, where: {strategy.max_iter: 1000, data: separable}, strategies: [early_stopping, map, posterior, firth]}
  - {title: "The risks on separable data", metric: log_loss, x: strategy.max_iter, log_x: true, log_y: true, where: {data: separable}}
  - {title: "The risks on quasi-separable data", metric: log_loss, x: strategy.max_iter, log_x: true, where: {data: quasi_separable}}
