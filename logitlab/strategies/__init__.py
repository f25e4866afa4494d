"""Ways of fitting. Each is one module with a `Strategy` class, and one YAML of its settings in conf/strategy/."""
