"""MLflow, in a process of its own: its import overlaps the fit, and no fault or hang in it can cost
a result."""
