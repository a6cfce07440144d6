"""Skip-gram on the tier's column slices."""
