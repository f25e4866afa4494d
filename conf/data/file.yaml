name: file
path: null  # text, Excel, Parquet, Stata, SPSS or SAS
target: null  # the outcome; every other column is a predictor
formula: null  # in place of target: died ~ age + sex
event: null  # needed unless the outcome is 0/1, true/false or yes/no
weights: null
trials: null
offset: null
groups: null
missing: drop  # drop, impute, indicator, multiple or error
imputations: 20  # for missing=multiple
missing_values: null  # further codes for a missing value, such as [999,.a]; age:999 holds in one column
literal: null  # spellings of a gap to keep as levels, such as [NA]
exclude: null  # columns to leave out
categorical: null  # columns to take as categories, exactly as written
sheet: null  # of a workbook, or the file in a zip archive
header: null  # false if there is none: the columns are then x1, x2, ...
dates: null  # day_first or month_first, where the column of eval.time does not show it
decimal: null  # point or comma, where the file does not show it
prediction: null  # task=calibrate: the column of predicted risks
id: null  # task=predict: a column to copy to the predictions
