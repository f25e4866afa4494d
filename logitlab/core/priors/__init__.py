"""Priors as plain data, and how their scales are learnt, sampled and allowed for."""
