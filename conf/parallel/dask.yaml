name: dask
workers: null  # for the local cluster that starts when there is no address
address: null  # a running scheduler
