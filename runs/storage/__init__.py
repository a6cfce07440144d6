"""Files, folders and leases, on any kind of storage."""
