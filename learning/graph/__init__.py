"""Building adjacency lists from edge rows, one bucket of nodes at a time."""
