"""Spark itself: starting it, running tasks that reach the tier, and reading and writing its files."""
