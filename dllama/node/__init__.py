"""One machine's shards, run together."""
