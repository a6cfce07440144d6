"""The coordinator: it tracks servers and jobs, and publishes the map of partitions."""
