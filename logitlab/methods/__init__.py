"""Whatever can be fitted to a data set and then predict: strategies, outside classifiers, and wrappers of either."""
