"""Plain functions of outcomes, log-odds and weights. They know nothing of models."""
