name: mlflow
uri: null  # MLFLOW_TRACKING_URI, or else mlflow.db in the current folder
experiment: null  # MLFLOW_EXPERIMENT_NAME, or else logitlab
