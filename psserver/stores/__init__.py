"""What a partition can hold. Stores check every request, and know nothing of gRPC."""
