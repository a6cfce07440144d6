"""Compiled loops over flat arrays. Nothing here checks bounds: the stores do, where a request enters."""
