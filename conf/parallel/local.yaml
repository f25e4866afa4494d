name: local
workers: null  # as many cores as help
