name: file
path: null  # CSV, TSV, Excel or Parquet
target: null  # the outcome; every other column is a predictor
formula: null  # in place of target: died ~ age + sex
event: null  # needed unless the outcome is 0/1, true/false or yes/no
weights: null
trials: null
offset: null
groups: null
missing: drop  # drop, impute or error
exclude: null  # columns to leave out
categorical: null  # columns to take as categories, exactly as written
sheet: null
decimal: null  # point or comma, where the file does not show it
prediction: null  # task=calibrate: the column of predicted risks
id: null  # task=predict: a column to copy to the predictions
