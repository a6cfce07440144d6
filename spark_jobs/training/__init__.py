"""The driver's side of training: rounds of Spark tasks, with checkpoints between them."""
