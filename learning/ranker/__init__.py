"""The ranker: candidates from short paths, their features, and the network that orders them."""
