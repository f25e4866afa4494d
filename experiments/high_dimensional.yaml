title: The MLE with many predictors
question: >-
  As predictors are added to 600 rows, by how much does the MLE overstate its slopes, and where does it stop existing? The theory is that of
  Sur and Candes (2019), for Gaussian predictors.
replicates: 100
test_rows: 1000
intervals: false
separated: exclude
data: {name: balanced, n: 600}
factors:
  p: [15, 30, 60, 90, 120, 150, 180, 210, 240, 270, 300]
  signal: [1.0, 2.236, 4.55]
strategies: [mle, map]
notes:
  - Inflation is the least-squares factor between the estimated and the true slopes.
  - The theory is a limit for large n, with no intercept. These fits have one, and its true value is 0.
  - Near the frontier only the data sets that are not separated have an inflation, which pulls its median down.
figures:
  - {title: "By how much are the slopes overstated?", metric: inflation, x: p, statistic: median, ideal: 1, theory: inflation, log_y: true}
  - {title: "Where does the MLE stop existing?", metric: mle_exists, x: p, theory: mle_exists, strategies: [mle]}
  - {title: "Are the risks too extreme?", metric: calibration_slope, x: p, statistic: median, ideal: 1}
