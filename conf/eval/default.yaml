folds: 5  # 0 skips evaluation
repeats: null  # 3, or 1 above 20,000 rows
test_rows: 100000  # the fresh sample that scores a fit to synthetic data
