"""Vectors as DataFrames: from the tier, and from a published run."""
