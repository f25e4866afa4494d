sd: learn  # or a number, or auto
standardize: numbers  # or true, or false
intercept_sd: null
family: normal  # or student_t, or horseshoe
df: null  # of student_t; null means 3
terms: null  # such as {treated: {mean: -0.2, sd: 0.35}}
