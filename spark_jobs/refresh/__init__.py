"""What a refresh and its gates do in Spark: held-out edges, the warm start, departed nodes, and inspection."""
