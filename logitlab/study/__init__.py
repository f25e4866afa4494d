"""Evaluation: one trial, cross-validation, comparisons and simulation studies."""
