"""What `laplace` and `posterior` are built from."""
