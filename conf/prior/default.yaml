sd: 2.5  # or auto
standardize: true
intercept_sd: null
