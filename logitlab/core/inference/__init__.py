"""Intervals, tests and influence for a fit."""
