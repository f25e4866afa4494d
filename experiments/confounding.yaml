title: What shrinkage does to an adjusted odds ratio
question: >-
  An exposure, x1, has no effect, but is likelier where 14 other columns raise the risk. Every fit adjusts for them all.
  As that confounding grows, what do the fits that shrink their slopes say about the exposure?
  The slope shown for map is the shrunk one that its risks use; its odds ratio and interval come from an unshrunk fit.
replicates: 250
test_rows: 1000
recommend: false
data: {name: confounded, p: 15, coefficient: 0.0, signal: 1.0}
factors:
  confounding: [0, 1, 2, 3]
  n: [200, 1000]
strategies:
  - firth
  - mle
  - map
  - {name: map, label: a ridge on the confounders, prior: {sd: 0.2, terms: {x1: {sd: 10}}}}
  - lasso
notes:
  - Confounding is how far one SD of the other columns' sum raises the log-odds of being exposed.
  - >-
    The slope of map is the shrunk one that its risks use. Its interval is that of the unshrunk fit, which is Firth's
    here, and so is the odds ratio that logitlab reports for it.
  - The ridge is a prior of SD 0.2 on each of the other slopes, which leaves that of the exposure free. The lasso has no intervals.
figures:
  - {title: "What log odds ratio does a null exposure get?", metric: first_slope, x: confounding, ideal: 0}
  - {title: "How often does its interval hold the truth?", metric: first_coverage, x: confounding, ideal: 0.95, tolerance: 0.03}
  - {title: "What does shrinkage do for the risks?", metric: log_loss_above_best, x: confounding}
