"""Designs, the compiled passes over their rows, and the linear algebra on their Hessians."""
