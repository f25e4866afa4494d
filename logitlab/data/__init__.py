"""Data sets, the files they come from, their encoding and their splits."""
