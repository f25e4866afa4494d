"""Held-out evaluation: splits, the one trial that every method goes through, and what is concluded
from it."""
