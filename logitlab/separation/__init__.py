"""Whether the MLE exists, and if not, which terms diverge."""
