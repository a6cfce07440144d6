"""The ranker in Spark: a run's edges, the ones that it holds out, and the passes that rank by blocks of nodes."""
