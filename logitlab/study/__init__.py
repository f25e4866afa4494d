"""Simulation studies: many trials on drawn data, stored as they finish, and summarised."""
