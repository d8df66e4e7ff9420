"""The shared vocabulary: block formats, model configs, shards, ops and steps."""
