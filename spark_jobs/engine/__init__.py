"""Running on Spark: its session, its tasks, and its storage. It imports nothing, for the sake of `daemon`."""
