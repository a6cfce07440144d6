"""Delta and Iceberg tables, whose files also hold old rows, so that only their logs give the live ones."""
