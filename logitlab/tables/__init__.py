"""Users' files and frames: opening them, and what their cells mean."""
