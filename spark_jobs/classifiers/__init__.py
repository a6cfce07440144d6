"""Fitting and applying classifiers in Spark."""
