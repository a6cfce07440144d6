"""Skip-gram with negative sampling: the worker's side of training on column slices."""
