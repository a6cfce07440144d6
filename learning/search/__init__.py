"""The highest dot products among vectors that fit one process."""
