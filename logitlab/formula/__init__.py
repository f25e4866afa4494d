"""Formulas: parsed, checked, and evaluated into a design's columns."""
