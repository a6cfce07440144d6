"""HOPE: the truncated SVD of a matrix of proximities that is never formed."""
