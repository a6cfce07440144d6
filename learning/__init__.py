"""The algorithms as plain functions of arrays and of a client of the tier. No Spark."""
