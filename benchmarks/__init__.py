"""Timings beside other libraries, at equal accuracy. Run with `make bench`."""
