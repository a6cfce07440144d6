"""`psembed.load`: a run in an application's own memory. Nothing here imports Spark."""
