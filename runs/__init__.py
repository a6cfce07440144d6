"""The output folder: where a run's files are, what they say, and how they are published and read. No Spark."""
