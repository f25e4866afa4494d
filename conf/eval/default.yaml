folds: 5  # 0 skips evaluation; under eval.time, the number of periods
repeats: null  # 3, or 1 above 20,000 rows
test_rows: 100000  # the fresh sample that scores a fit to synthetic data

# Naming one of these four replaces the random folds.
test: null  # another file
time: null  # a date or number column: each later period is scored by a fit to the earlier ones
centres: null  # a column: each centre is scored by a fit to the others
bootstrap: null  # a number of resamples: the apparent figures, less their optimism

thresholds: []  # risks at which to give sensitivity, specificity, PPV, NPV and net benefit
