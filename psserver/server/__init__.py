"""The server: it holds the partitions that the map gives it and answers requests about them."""
