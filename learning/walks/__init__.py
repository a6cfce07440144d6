"""Random walks as batched queries to the tier."""
