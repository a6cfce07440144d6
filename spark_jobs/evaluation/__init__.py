"""Scoring a published run. Spark draws a bounded sample, and the driver scores it."""
