"""Scores of vectors at classifying nodes and at predicting links."""
