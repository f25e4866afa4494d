prevalence: null  # the expected share of events
parameters: null  # candidate slopes: one for each number, and for each level but the first
auc: null  # the AUC that you expect,
r2: null  # or else the Cox-Snell R²
