"""From edge rows to a numbered graph on the tier."""
