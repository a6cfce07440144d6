"""Finding the nodes that score highest against a seed set, or against every node."""
