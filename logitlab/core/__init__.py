"""A problem: the checked rows that a strategy sees, and the objective that it minimises."""
