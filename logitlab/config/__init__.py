"""The settings: their schema, what their names stand for, and one run's choice of them."""
