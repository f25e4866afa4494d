from logitlab.config.lookup import instantiate, own_modules  # noqa: F401  TRANSITION
