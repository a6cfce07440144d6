"""Scores of vectors at classifying nodes, predicting links and recommending."""
