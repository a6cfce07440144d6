"""The stages that run in Spark, one module or folder each."""
