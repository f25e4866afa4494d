name: equal_slopes
n: 500
p: 3
intercept: 0.0
coefficient: 1.0  # shared by the p independent N(0, 1) columns
omitted: 0.0  # the slope of one more such column, which the data lacks
observe_omitted: false
outlier: null  # add one row at this value of x1
outlier_label: wrong  # or right
