name: local
workers: null  # all cores
