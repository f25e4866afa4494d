"""The likelihood, and the solvers and diagnostics built on it. Arrays in, arrays out."""
