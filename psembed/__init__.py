"""Node embeddings from edge tables, on Spark and a parameter server."""
