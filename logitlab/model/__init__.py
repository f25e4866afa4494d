"""An encoding and a fit together: described, scored, saved and loaded."""
