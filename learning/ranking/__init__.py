"""Vectors for retrieval: a sampled softmax over cosines, and a column of popularity."""
