"""The parameter-server tier: coordinator, servers, stores, kernels and clients. Never imports pyspark."""
