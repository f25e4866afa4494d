from logitlab.config.spec import as_mapping, described  # noqa: F401  TRANSITION
