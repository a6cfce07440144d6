"""struc2vec: distances between degree sequences, and the multilayer graph that they make."""
