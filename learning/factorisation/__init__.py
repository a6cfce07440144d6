"""Matrix factorisation: one worker's users and ratings, trained against a table of items."""
