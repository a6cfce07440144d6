"""Node features in Spark: their codes, their part in the vectors, and vectors for the nodes that training never saw."""
