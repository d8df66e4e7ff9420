"""Model files, opened as one kind of checkpoint."""
