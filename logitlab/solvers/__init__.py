"""Newton's method with its start, the elastic net's path, and plain descent."""
