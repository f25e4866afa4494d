"""A fit, and how sure it is: intervals and tests."""
