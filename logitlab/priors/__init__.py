"""Priors as plain data, and how their scales are learnt and sampled."""
