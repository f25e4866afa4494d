title: Coverage of 95% intervals in small samples
question: How often do Wald, profile, Firth, MAP and posterior intervals hold the true slope, and how wide are they?
replicates: 300
test_rows: 1000
recommend: false
data: {name: balanced, p: 3, prevalence: 0.25}
factors:
  n: [25, 50, 100, 200]
  signal: [1.0, 2.5]
strategies:
  - {name: mle, label: mle_wald, interval: wald}
  - {name: mle, label: mle_profile, interval: profile}
  - {name: firth, interval: profile}
  - map
  - {name: posterior, draws: 500}
notes:
  - Coverage and width are averaged over the three slopes of a fit.
  - The interval of map is that of its unshrunk fit, which is Firth's here, and its bias is that of its shrunk slopes.
  - >-
    Where a slope diverges, its profile interval is one-sided, and its Wald interval is taken as its limit, the whole
    line. Both have infinite width.
figures:
  - {title: "How often do they hold the true slope?", metric: coverage, x: n, ideal: 0.95, tolerance: 0.02, log_x: true}
  - {title: "How wide are they?", metric: interval_width, x: n, statistic: median, log_x: true, log_y: true}
  - {title: "Are the slopes biased?", metric: bias, x: n, statistic: median, ideal: 0, log_x: true}
