"""The compiled passes over the rows, and what they are built from."""
