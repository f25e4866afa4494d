"""Data sets: loaded from a table or drawn, encoded, and split."""
