"""Matrix factorisation: ratings and users stay with the Spark workers, and items live in a table."""
